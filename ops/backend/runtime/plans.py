"""Checks a call once, and repeats it cheaply.

A small operator's time is mostly Python's: each look at a tensor costs a tenth of a microsecond. So a public
function works out a plan from its arguments, and later calls with arguments of the same kind reuse it.
"""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.torch_private import (
    EMPTY_STRIDED,
    Allocator,
    count_dispatch_modes,
    current_gpu,
    is_jit_tracing,
    tensor_guard,
)

# Sets of scalars that a function remembers, and kinds of tensors for each.
MOST_SCALARS = 256
MOST_KINDS = 16
# Batch sizes for which a plan keeps its launch ready.
MOST_BATCHES = 256
_is_nested = operator.attrgetter("is_nested")

Result = TypeVar("Result")
CallPlan = Callable[..., Result]


def planned(
    make: Callable[..., CallPlan[Result]],
    batched: Collection[int] = (),
    strided: bool = False,
    traced: Callable[..., Result] | None = None,
) -> Callable[[tuple[Any, ...], tuple[Any, ...]], Result]:
    """Turns `make(tensors, *scalars)` into a function of `(tensors, scalars)`.

    `make` checks the arguments and returns a function of the tensors, which is given them in row-major order.
    That may rely on the scalars and on each tensor's dtype, device and shape, but for the first size of the
    tensors at the positions in `batched`. It must keep no tensor. It runs with the first tensor's device
    current. With `strided`, it is given the tensors as they are, and may rely on their strides too.

    A trace, or a call on tensors that have no values, gets `traced(tensors, *scalars)`. Without that,
    `torch.compile` leaves its graph.
    """
    known: dict[tuple[Any, ...], Sequence[tuple[int, Callable[..., bool], int, CallPlan[Result]]]] = {}

    def call(tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Result:
        if is_dynamo_compiling():  # it would free a tensor of which only the address is still needed
            if traced is not None:
                return traced(tensors, *scalars)
            result: Result = torch.compiler.disable(call)(tensors, scalars)
            return result
        try:
            # A guard aborts the process on a nested tensor.
            kinds = () if any(map(_is_nested, tensors)) else known.get(scalars, ())
        except (AttributeError, TypeError):  # not a tensor, or not a scalar: `make` will say which
            make(tensors, *scalars)
            raise
        if count_dispatch_modes() or is_jit_tracing():  # the guards turn away the rest of what is traced
            kinds = () if traced and is_traced(tensors[0]) else kinds
        for count, fits, gpu, plan in kinds:
            if count == len(tensors) and fits(*tensors):
                return plan(*tensors) if gpu < 0 or gpu == current_gpu() else _on_its_device(plan, tensors)

        if traced and is_traced(tensors[0]):
            return traced(tensors, *scalars)
        plan = make(tensors, *scalars)
        if any(tensor.is_neg() for tensor in tensors):
            return call(tuple(tensor.resolve_neg() for tensor in tensors), scalars)
        if not strided and any(tensor.stride() != row_major(tensor.shape) for tensor in tensors):
            plan = functools.partial(_on_copies, plan)
        # Whether a tensor may require a gradient depends on the caller's mode, which can change.
        if not any(tensor.requires_grad for tensor in tensors):
            if len(known) >= MOST_SCALARS:
                known.clear()
            kind = len(tensors), _guard(tensors, batched), tensors[0].get_device(), plan
            known[scalars] = [kind, *kinds[: MOST_KINDS - 1]]
        return _on_its_device(plan, tensors)

    return call


def allocator(device: torch.device) -> Allocator:
    """`torch.empty_strided(size, stride, dtype)` at half the cost, for use while `device` is current."""
    return EMPTY_STRIDED[device.type]


def _on_its_device(plan: CallPlan[Result], tensors: tuple[Tensor, ...]) -> Result:
    with torch.cuda.device(tensors[0].get_device()):  # -1, for the CPU, changes nothing
        return plan(*tensors)


def _guard(tensors: Sequence[Tensor], batched: Collection[int]) -> Callable[..., bool]:
    sizes = [
        [None if place in batched and axis == 0 else size for axis, size in enumerate(tensor.shape)]
        for place, tensor in enumerate(tensors)
    ]
    return tensor_guard(tensors, sizes)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def _on_copies(plan: CallPlan[Result], *tensors: Tensor) -> Result:
    return plan(*(tensor.contiguous() for tensor in tensors))
