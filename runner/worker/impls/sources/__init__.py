"""Makes a function in a C, C++ or CUDA C file a callable of the op's arguments, which returns its outputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.core.case import Source
from runner.worker import torch_private
from runner.worker.impls.sources import c, cuda
from runner.worker.impls.sources.operands import Operand, operands_of, whole
from runner.worker.op_case import OpCase


def load(source: Source, case: OpCase, args: tuple[Any, ...], macros: dict[str, Any]) -> Callable[..., Any]:
    numbers = {f"in{place}": one for place, one in enumerate(args) if isinstance(one, int | float)}
    names = {**case.shape, **macros, **numbers}
    forms = [_form(entry, case, names) for entry in source.outputs]
    operands = operands_of(source, args, forms, names, case.device)
    launch = (cuda if source.is_cuda else c).launcher(source, case, macros, operands, names)
    makers = [_maker(entry, form, case.device) for entry, form in zip(source.outputs, forms, strict=True)]
    return _Kernel(launch, operands, makers)


class _Kernel:
    def __init__(
        self, launch: Callable[..., None], operands: list[Operand], makers: list[Callable[[], Tensor]]
    ) -> None:
        self.launch, self._makers = launch, makers
        self._values = [one.value for one in operands]
        self._pointers = [(slot, one.place) for slot, one in enumerate(operands) if one.place is not None]

    def __call__(self, *tensors: Any) -> Any:
        count, values = len(tensors), self._values
        for make in self._makers:
            tensors += (make(),)
        for slot, place in self._pointers:
            values[slot] = tensors[place].data_ptr()
        self.launch(*values)
        return tensors[count] if len(tensors) == count + 1 else tensors[count:] or None


def _form(entry: dict[str, Any], case: OpCase, names: dict[str, Any]) -> Tensor:
    """An output without memory."""
    size, strides = ([whole(n, names, "outputs") for n in entry.get(key, ())] for key in ("size", "strides"))
    dtype = getattr(torch, entry["dtype"]) if "dtype" in entry else case.dtype
    if strides:
        return torch.empty_strided(size, strides, dtype=dtype, device="meta")
    return torch.empty(size, dtype=dtype, device="meta")


def _maker(entry: dict[str, Any], form: Tensor, device: torch.device) -> Callable[[], Tensor]:
    empty = torch_private.allocator(form, device)
    if "distribution" not in entry:
        return empty
    return functools.partial(lambda value: empty().fill_(value), entry["distribution"] == "ones")
