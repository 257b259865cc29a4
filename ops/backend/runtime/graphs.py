"""How a function meets `torch.compile`. Importing the compiler takes a second, so only a trace does."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ops.backend.runtime.torch_private import TRACED, count_dispatch_modes, is_jit_tracing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_in_operator = contextvars.ContextVar("in_operator", default=False)


def is_traced(tensor: Tensor) -> bool:
    """Whether a call must be one of torch's operators: something records those, or `tensor` has no values."""
    if is_dynamo_compiling() or type(tensor) in TRACED or tensor.is_meta:
        return True
    return (count_dispatch_modes() > 0 or is_jit_tracing()) and not _in_operator.get()


def operator_kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """What it calls launches kernels, though a mode may be watching its allocations."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        token = _in_operator.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            _in_operator.reset(token)

    return call


def as_a_view_of(base: Tensor) -> AbstractContextManager[object]:
    """For making a subclass's view, which shares its base's version counter, and so its mode."""
    is_foreign = torch.is_inference_mode_enabled() and not base.is_inference()
    return torch.inference_mode(False) if is_foreign else nullcontext()


def constants(values: Iterable[int]) -> tuple[int, ...]:
    """A graph is specialised on any that are symbols."""
    return tuple(map(int, values))


def outside_graphs(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        run = torch.compiler.disable(function) if is_dynamo_compiling() else function
        return run(*args, **kwargs)

    return call


def as_one_node(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.allow_in_graph`: the compiler does not read `function`, but runs it on fake tensors.

    `function` must stand at the top level of its module, where the node finds it by name.
    """
    name = f"{function.__module__}:{function.__name__}"

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_dynamo_compiling():
            from ops.backend.runtime.node import call_by_name

            return cast(Result, call_by_name(name, *args, **kwargs))
        return function(*args, **kwargs)

    return call


def concatenated(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, which the CPU's autocast refuses for the 16-bit dtype that is not its own."""
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        return torch.cat(list(tensors), dim)
