"""What the reference gives for a case's arguments, and how far right answers may be from that."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.case import Call
from runner.worker import randomness, torch_private
from runner.worker.arguments import Arguments, dense_tensors, writable
from runner.worker.checking import closeness, distribution, outputs, tf32
from runner.worker.checking.probes import assertions_on_the_host
from runner.worker.devices.base import Device
from runner.worker.impls import captured
from runner.worker.impls.binding import Backward, bind
from runner.worker.op_case import OpCase

# An output with no more elements than this says little about its own errors, so it gets more tries.
FEW_ELEMENTS = 64
TRIES, TRIES_FOR_FEW = 2, 6


@dataclass(frozen=True)
class Answer:
    """What one call of the reference returned, and what it left in the arguments that it changed."""

    result: Any
    written: dict[int, Any]
    backward: bool

    def value(self, inplace: Collection[int] = ()) -> Any:
        """What returns nothing has its answer in the arguments that it writes."""
        positions = [position for position in inplace if position in self.written] or list(self.written)
        return outputs.picked(self.written, positions) if self.result is None and positions else self.result

    def outputs(self, inplace: Collection[int] | None = None) -> dict[str, Any]:
        changed = {n: value for n, value in self.written.items() if inplace is None or n in inplace}
        return outputs.of_call(self.value(inplace or ()), self.backward, changed)


class Reference:
    """One reference, with what has been learnt of it over a case's sets of inputs."""

    def __init__(self, call: Call, backward: Backward | None, device: Device, may_fall_back: bool) -> None:
        """With `may_fall_back`, a baseline that cannot run in float64 serves in its own dtype."""
        self.call, self.backward, self.device, self._may_fall_back = call, backward, device, may_fall_back
        self.in_float64 = call.in_float64
        self.is_random = False
        self.dtypes: dict[str, torch.dtype] = {}  # of the baseline's outputs in the case's own dtype
        self.stateful: tuple[int, ...] = ()  # the positions of modules that it changes
        self.scales: dict[str, float] = {}  # of its outputs on the declared inputs
        self.notes: list[str] = []
        self._not_finite: int | None = None  # how many elements were, on the declared inputs
        self._digests: set[tuple[float, ...]] = set()

    @property
    def varies(self) -> bool:
        return len(self._digests) > 1

    def on(self, case: OpCase, arguments: Arguments, probe: str = "") -> "ReferenceResult":
        """The first set of inputs must be the declared one. A probe that cannot be used is a `ValueError`."""
        is_first = self._not_finite is None
        with self.guarded(probe):
            answer = self._study(case, arguments) if is_first else None
            answer = answer or self.run(case, arguments, self.in_float64)
        found = ReferenceResult(self, case, arguments, probe, answer)
        if self._not_finite is None:
            self._not_finite, self.scales = found.not_finite, found.scales
            modules = (n for n in answer.written if _is_a_module(arguments.values[n]))
            self.stateful = tuple(modules)
            gradients = [value for name, value in found.outputs.items() if name.startswith("gradient")]
            if self.backward and all(gradient is None for gradient in gradients):
                raise ValueError("it gives no gradient, and this variant runs the backward pass")
        if probe and found.not_finite > self._not_finite:
            raise ValueError("it is not finite")
        self._digests.add(found.digest)
        return found

    def run(self, case: OpCase, arguments: Arguments, wide: bool, copies: Any = None) -> Answer:
        """On `copies` of the arguments, by default as they were before any impl changed them."""
        args = copies or arguments.originals(widen=wide)
        before = Arguments(args) if copies else None
        own = dataclasses.replace(case, dtype=torch.float64) if wide else case

        def work() -> Any:
            randomness.seed(case)
            bound = bind(self.call, own, args, self.backward)
            randomness.seed(case)
            state, result = randomness.state(case), bound()
            self.is_random |= state != randomness.state(case)
            return result

        may_capture = wide and not isinstance(self.call.function, str)
        result = self.device.fetch(
            captured.in_float64(work, args, case.dtype) if may_capture else work(), own.dtype
        )
        # It may be in a buffer that the impls write too.
        result = torch_private.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), result)
        changed = before.changed() if before else arguments.differing(args)
        return Answer(result, {position: args[position] for position in changed}, bool(self.backward))

    def guarded(self, is_unusual: object) -> AbstractContextManager[Any]:
        """A failed assertion on a GPU would end the process's use of it."""
        return assertions_on_the_host() if is_unusual and self.device.is_gpu else contextlib.nullcontext()

    def _study(self, case: OpCase, arguments: Arguments) -> Answer | None:
        """Decides whether the baseline can serve in float64."""
        if not self.in_float64:
            return None
        forms = None
        with contextlib.suppress(Exception):  # its own row will say so
            native = self.run(case, arguments, wide=False).outputs()
            self.dtypes = {name: one.dtype for name, one in native.items() if isinstance(one, Tensor)}
            forms = _forms(native)
            del native
        if not self.is_random:  # in float64 it would draw other numbers
            try:
                answer = self.run(case, arguments, wide=True)
                if not self.call.may_fall_back or forms in (None, _forms(answer.outputs())):
                    return answer
                self.notes.append("the reference ran in its own dtype: float64 gave other outputs")
            except Exception as error:
                if not (self.dtypes and (self._may_fall_back or isinstance(error, torch.OutOfMemoryError))):
                    raise
                self.notes.append(f"the reference ran in its own dtype: float64 gave {type(error).__name__}")
        self.in_float64 = False
        return None


class ReferenceResult:
    """A reference's answer for one set of inputs. What only a doubtful result needs is found on demand."""

    def __init__(
        self, reference: Reference, case: OpCase, arguments: Arguments, probe: str, answer: Answer
    ) -> None:
        self.reference, self.case, self.arguments, self.probe, self.answer = (
            reference,
            case,
            arguments,
            probe,
            answer,
        )
        self.outputs = answer.outputs()
        tensors = {
            name: closeness.where_quickest(outputs.as_real(one))
            for name, one in self.outputs.items()
            if isinstance(one, Tensor)
        }
        self.scales = {name: closeness.scale_of(tensor) for name, tensor in tensors.items()}
        self.not_finite = outputs.count_not_finite(self.outputs)
        some = (distribution.sampled(tensor).nan_to_num(0, 0, 0) for tensor in tensors.values())
        sums = (float(values.cumsum(0).sum()) for values in some)  # which depend on the order too
        self.digest = (*self.scales.values(), *sums)
        self._natural: dict[Any, dict[str, list[closeness.Errors]]] = {}
        self._draws: list[dict[str, Tensor]] = []

    def in_own_dtype(self) -> Answer | None:
        """None if the reference fails or overflows there."""
        if not self.reference.in_float64:
            return self.answer
        with contextlib.suppress(Exception), self.reference.guarded(self.probe):
            native = self.reference.run(self.case, self.arguments, wide=False)
            return native if outputs.count_not_finite(native.outputs()) <= self.not_finite else None
        return None

    def natural_errors(
        self, rtols: dict[str, float], least: float, inplace: tuple[int, ...]
    ) -> dict[str, list[closeness.Errors]]:
        """Those of the reference in the case's dtype: as it is, and with its inputs moved a little.

        The inputs move by their dtype's epsilon, or by `least` if that is more.
        """
        if (key := (*rtols.items(), least, inplace)) not in self._natural:
            want, found = (
                self.answer.outputs(inplace),
                self._natural.setdefault(key, {name: [] for name in rtols}),
            )
            few = any(want[name].numel() <= FEW_ELEMENTS for name in rtols)
            for answer in self._right_answers(least, TRIES_FOR_FEW if few else TRIES):
                for name, got in answer.outputs(inplace).items():
                    if name in rtols and isinstance(got, Tensor) and got.shape == want[name].shape:
                        pair = outputs.as_real(got), outputs.as_real(want[name])
                        found[name].append(errors := closeness.errors_of(*pair, rtols[name], 0))
                        errors.counts[-1] = 0  # an overflow excuses nothing
        return self._natural[key]

    def draws(self, name: str) -> list[Tensor]:
        """Samples of that output under other seeds."""
        for offset in range(len(self._draws), distribution.DRAWS):
            case = dataclasses.replace(self.case, seed=self.case.seed + offset + 1)
            found = self.reference.run(case, self.arguments, wide=False).outputs().items()
            self._draws.append(
                {k: distribution.sampled(outputs.as_real(v)) for k, v in found if isinstance(v, Tensor)}
            )
        return [draw[name] for draw in self._draws]

    def _right_answers(self, least: float, tries: int) -> Iterator[Answer]:
        if self.reference.in_float64 and (native := self.in_own_dtype()):
            yield native
            del native
        if rounded := self._in_tf32():
            yield rounded
            del rounded
        for attempt in range(tries):
            if answer := self._input_sensitivity(least, self.case.seed + 1000 * (attempt + 7)):
                yield answer

    def _in_tf32(self) -> Answer | None:
        """What the baseline is allowed to do, an impl is too."""
        reference = self.reference
        if reference.call.is_baseline and reference.device.has_tf32 and self.case.dtype == torch.float32:
            with contextlib.suppress(Exception), reference.guarded(self.probe):
                with torch_private.without_compiling(), tf32.wherever_allowed() as mode:
                    answer = reference.run(self.case, self.arguments, wide=False)
                return answer if mode.was_used else None
        return None

    def _input_sensitivity(self, least: float, seed: int) -> Answer | None:
        _perturb(moved := self.arguments.originals(), least, seed)
        with contextlib.suppress(Exception), self.reference.guarded(True):  # it may refuse such inputs
            return self.reference.run(self.case, self.arguments, wide=False, copies=moved)
        return None


def _perturb(values: tuple[Any, ...], least: float, seed: int) -> None:
    """Whole numbers stay, since they may be counts, masks or indices."""
    for place, tensor in enumerate(map(writable, dense_tensors(values))):
        can_move = tensor.is_floating_point() and tensor.element_size() > 1
        if can_move and distribution.sampled(tensor).frac().nan_to_num().any():
            size, generator = max(least, torch.finfo(tensor.dtype).eps), torch.Generator(tensor.device)
            noise = torch.empty_like(tensor).uniform_(
                -size, size, generator=generator.manual_seed(seed + place)
            )
            tensor.addcmul_(tensor.clone(), noise)


def _forms(named: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(one, "shape", None) for name, one in named.items() if name.startswith("output")}


def _is_a_module(value: Any) -> bool:
    return all(isinstance(leaf, nn.Module) for leaf in torch_private.tree_leaves(value))
