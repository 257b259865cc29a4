"""What capturing asks of a worker: to record a step, and to try the cases that were written for it."""

import importlib
import inspect
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from runner.core.case import Case, DeviceSpec, Impl, Timing
from runner.core.errors import UsageError, describe
from runner.core.step import Replayed, Step
from runner.worker import inputs, switches
from runner.worker.arguments import Arguments, bits, is_dense
from runner.worker.capture import recording
from runner.worker.checking.outputs import has_nothing_finite
from runner.worker.impls.binding import Backward, bind
from runner.worker.impls.lookup import find
from runner.worker.op_case import OpCase
from runner.worker.service import Worker


def record(worker: Worker, path: str, folder: Path, modules: Collection[str], with_data: bool) -> Step:
    try:
        return recording.record(checked(find(path)), folder, modules, with_data)
    except UsageError:
        raise
    except worker.caught as error:
        theirs = [
            one
            for one in traceback.extract_tb(error.__traceback__)
            if Path(__file__).parents[2] not in Path(one.filename).parents and "importlib" not in one.filename
        ]
        lines = [*traceback.format_list(theirs), *getattr(error, "__notes__", ())]
        raise UsageError(f"{path} failed: {describe(error)}\n{''.join(lines)}".rstrip()) from None


def checked(step: Any) -> Any:
    try:
        inspect.signature(getattr(step, "forward", step)).bind()
    except TypeError:
        raise UsageError(
            "the step must be a function that takes no arguments, such as `lambda: model(x)`"
        ) from None
    except ValueError:  # built into Python, and showing no signature
        pass
    return step


def survey(
    worker: Worker, spec: DeviceSpec, threads: int, dtypes: Collection[str], theirs: dict[str, Any]
) -> tuple[str, dict[str, float], dict[str, Any]]:
    """The hardware's name, its ceilings, and those of the step's switches that a worker must be given."""
    timer, usual = worker.timer(spec), switches.of_kernels()
    changed = {name: value for name, value in theirs.items() if usual.get(name) != value}
    with switches.changed(switches.threads(threads)), timer.device.in_use(), timer.in_use(Timing()):
        timer.start_clock()
        ceilings = worker.ceilings.of(timer, threads, {name: getattr(torch, name) for name in dtypes})
    return timer.device.hardware, ceilings, changed


def replay(worker: Worker, case: Case) -> Replayed:
    """Calls the first impl once, on memory that shows what it leaves unwritten."""
    importlib.invalidate_caches()
    device, (baseline, *others) = worker.timer(case.device).device, case.impls
    op_case = OpCase.of(case, device.torch_device, device.queue)
    try:
        with switches.changed(case.switches | switches.threads(op_case.threads)), device.in_use():
            arguments = Arguments(inputs.make(case.inputs, op_case, fresh=False))
            work = bind(
                baseline.call, op_case, arguments.values, Backward({}, False) if case.backward else None
            )
            with device.poisoned_memory():
                result = work()
                device.synchronize()
            changed = arguments.changed()
    except worker.caught as error:
        return Replayed(f"it fails on drawn inputs: {describe(error)}")
    outputs = result if isinstance(result, tuple) else (result,)
    unwritten = [
        place
        for place, one in enumerate(outputs)
        if is_dense(one) and (bits(one.detach()) == (255 if one.element_size() == 1 else -1)).any()
    ]
    if unwritten[:1] == [0] and outputs[0].is_floating_point():
        return Replayed("it leaves part of its result unwritten")
    tensors = [one for one in outputs if is_dense(one) and one.numel()]
    if tensors and all(map(has_nothing_finite, tensors)):
        return Replayed("it gives only NaN or infinities, so nothing could be checked")
    offered = [one.name for one in others if _applies(worker, one, op_case)]
    return Replayed("", changed, [place for place in unwritten if place], offered)


def _applies(worker: Worker, impl: Impl, case: OpCase) -> bool:
    try:
        return not (impl.skip and find(impl.skip)(case))
    except worker.caught:  # a project's own `ops` may stand in the library's place
        return False
