"""Follows the operators and the chosen modules that one call of a step runs."""

import bisect
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.profiler import record_function

from runner.core.step import COUNT, MODULE_FIELD, PROFILED, Callee
from runner.worker import inputs, operators, switches, torch_private
from runner.worker.arguments import tensor_bytes
from runner.worker.capture import origins, values
from runner.worker.capture.values import Describer, Unreplayable

# Ranges for the profiler: the first is followed by a call's position, and the second is our own work.
CALL, DESCRIBING = "opsweep#", "opsweep: describing"
# What a shape file would take for something else than an argument.
_RESERVED = ("grid", "cases", COUNT, PROFILED, MODULE_FIELD)


@dataclass(eq=False)
class Described:
    """Calls with like arguments share one."""

    callee: Callee
    device: torch.device
    fields: dict[str, Any] = field(default_factory=dict)
    given: Collection[str] = ()
    written: Collection[str] = ()
    cost: operators.Cost = field(default_factory=operators.Cost)


@dataclass(eq=False)
class ModuleCall:
    module: nn.Module
    first_node: int  # of autograd's that it made
    end_node: int = 0
    has_backward: bool = False
    described: Described | None = None  # once it has returned


@dataclass
class OperatorCall:
    name: str
    described: Described | None  # None if it runs no kernel
    within: ModuleCall | None


class Watcher:
    def __init__(self, folder: Path, modules: Collection[str], with_data: bool) -> None:
        self._folder, self._wanted, self._describer = folder, tuple(modules), Describer(folder, with_data)
        self._known: dict[Hashable, Described] = {}
        self._origin = functools.cache(functools.partial(origins.of_operator, folder=folder))
        self._with_data, self._is_paused, self.saw_compiled = with_data, False, False
        self.classes: set[str] = set()  # of all the modules that were called

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[OperatorCall]]:
        self._calls: list[OperatorCall] = []
        self._returned: list[ModuleCall] = []
        self._open: ModuleCall | None = None
        with contextlib.ExitStack() as stack:
            if self._wanted:
                # Removing such a hook leaves its mark, for which `torch.compile` would warn ever after.
                marks = switches.read(name for name in switches.HOOKS if name.endswith("_with_kwargs"))
                stack.callback(switches.write, marks)
                stack.enter_context(all_modules.register_module_forward_pre_hook(self._enter))
                stack.enter_context(
                    all_modules.register_module_forward_hook(self._leave, with_kwargs=True, always_call=True)
                )
            stack.enter_context(torch_private.every_operator(self._run))
            yield self._calls

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if self._is_paused or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        described, is_new = (
            self._of_operator(operator, args, kwargs) if operators.has_kernel(operator) else (None, False)
        )
        self._calls.append(OperatorCall(operator.name(), described, self._open or self._whose_backward()))
        with record_function(f"{CALL}{len(self._calls) - 1}"):
            result = operator(*args, **kwargs)
        if described and is_new:
            described.cost = operators.cost(operator, args, kwargs, result)
            if not _floats(args):
                described.callee = dataclasses.replace(described.callee, dtype=_dtype(result))
        return result

    def _of_operator(self, operator: Any, args: Any, kwargs: Any) -> tuple[Described, bool]:
        reason, given = "", (args, list(kwargs), list(kwargs.values()))
        try:
            key: Hashable = operator, values.form(given)
        except Unreplayable as error:
            key = operator, (reason := str(error)), _device(args, kwargs)
        if key in self._known:
            return self._known[key], False
        self.saw_compiled |= torch_private.is_within_compiled()
        found = Described(Callee(operator.name(), _dtype(args), reason=reason), _device(args, kwargs))
        try:
            if not (schema := torch_private.schema(operator)):
                raise Unreplayable("it takes functions")
            if "c10d" in operator.namespace:
                raise Unreplayable("it works with other processes")
            with self._describing():
                self._fill(found, operator, schema, args, kwargs, (operator, values.form(given, False)))
        except Unreplayable as error:
            found.callee = dataclasses.replace(found.callee, reason=str(error))
        return self._known.setdefault(key, found), True

    def _fill(
        self, found: Described, operator: Any, schema: Any, args: Any, kwargs: Any, key: Hashable
    ) -> None:
        origin, parameters = self._origin(operator), {_field(one.name): one for one in schema.arguments}
        given = dict(zip(parameters, args, strict=False)) | {
            _field(name): one for name, one in kwargs.items()
        }
        for place, (name, parameter) in enumerate(parameters.items()):
            is_read = not parameter.is_out and (place > 0 or operators.reads_first_argument(operator))
            value = given.get(name, parameter.default_value)
            found.fields[name] = self._describer.field(value, (key, name), found.device, is_read)
        found.given = set(given)
        found.written = [name for name, one in parameters.items() if one.is_write]
        found.callee = dataclasses.replace(
            found.callee,
            **origin._asdict(),
            positional=tuple(name for name, one in parameters.items() if not one.kwarg_only),
            keywords=tuple(name for name, one in parameters.items() if one.kwarg_only),
        )

    def _enter(self, module: nn.Module, args: Any) -> None:
        self.classes.add(name := type(module).__name__)
        if self._open is None and name.endswith(self._wanted):
            self._open = ModuleCall(module, torch_private.next_autograd_number())

    def _leave(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """A checkpoint ends its second forward pass early by raising. torch then gives no keywords."""
        if not (call := self._open) or call.module is not module:
            return
        self._open, call.end_node = None, torch_private.next_autograd_number()
        if len(rest) == 2:
            with self._describing():
                call.described = self._of_module(module, args, *rest)
            self._returned.append(call)
        else:
            call.described = next((one.described for one in self._returned if one.module is module), None)

    def _of_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> Described:
        device = _device([args, list(module.parameters())], kwargs)
        narrow = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        callee = Callee(
            type(module).__name__, _dtype([args, kwargs, list(module.parameters())]), is_module=True
        )
        try:
            saved = origins.pickled(module, self._folder, self._with_data)
            names = _unique(
                [*_argument_names(module, len(args)), *origins.tensor_names(module, saved.tensors)], kwargs
            )
            given = dict(zip(names, (*args, *saved.tensors), strict=True)) | kwargs
            if taken := [name for name in kwargs if name in _RESERVED]:
                raise Unreplayable(f"a shape file cannot hold its keyword '{taken[0]}'")
            wanted = [one.requires_grad and torch.is_grad_enabled() for one in _tensors(given)]
            key = saved.file, narrow, tuple(given), values.form(list(given.values())), tuple(wanted)
        except Unreplayable as error:
            return Described(dataclasses.replace(callee, reason=str(error)), device)
        if key not in self._known:
            fields = {name: self._describer.field(one, (key, name), device) for name, one in given.items()}
            entries = [entry for entry in inputs.entries(list(fields.values())) if "size" in entry]
            for entry, is_wanted in zip(entries, wanted, strict=True):
                entry |= {"requires_grad": True} if is_wanted else {}
            fields[MODULE_FIELD] = saved.file
            origin = origins.of_module(len(saved.tensors), saved.folders)
            callee = dataclasses.replace(
                callee,
                **origin._asdict(),
                positional=tuple(names),
                keywords=tuple(kwargs),
                autocast=str(narrow or "").removeprefix("torch."),
            )
            cost = operators.Cost(tensor_bytes([given, result]))
            self._known[key] = Described(callee, device, fields, tuple(given), (), cost)
        return self._known[key]

    def _whose_backward(self) -> ModuleCall | None:
        if not self._returned or (node := torch_private.running_autograd_number()) is None:
            return None
        # A checkpoint's second forward pass may run on another thread, which numbers its nodes anew.
        place = bisect.bisect_right(self._returned, node, key=lambda call: call.first_node)
        if (
            not (call := self._returned[place - 1]).first_node <= node < call.end_node
            or torch.is_grad_enabled()
        ):
            return None
        call.has_backward = True
        return call

    @contextlib.contextmanager
    def _describing(self) -> Iterator[None]:
        self._is_paused = True
        try:
            with record_function(DESCRIBING):
                yield
        finally:
            self._is_paused = False


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(value) if isinstance(leaf, Tensor)]


def _floats(value: Any) -> list[Tensor]:
    return [one for one in _tensors(value) if one.dtype in values.FLOATS]


def _dtype(value: Any) -> str:
    return str(next((one.dtype for one in _floats(value)), torch.float32)).removeprefix("torch.")


def _device(args: Any, kwargs: Any) -> torch.device:
    """The CPU, unless the call involves another."""
    devices = [one.device for one in _tensors([args, kwargs])] + [kwargs.get("device")]
    found = next(
        (one for one in devices if isinstance(one, torch.device) and one.type != "cpu"), torch.device("cpu")
    )
    return torch.device("cuda", torch.cuda.current_device()) if found == torch.device("cuda") else found


def _field(name: str) -> str:
    return f"{name}_" if name in _RESERVED else name


def _argument_names(module: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"arg{place}" for place in range(len(names), count))][:count]


def _unique(names: list[str], taken: Collection[str]) -> list[str]:
    found: list[str] = []
    for name in map(_field, names):
        while name in found or name in taken:
            name += "_"
        found.append(name)
    return found
