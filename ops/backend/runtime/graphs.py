"""How a function meets `torch.compile`. Importing the compiler takes a second, so only a trace does."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The types of the tensors of a trace, which have no memory.
TRACED = frozenset({FakeTensor, FunctionalTensor})
# The functions of `as_one_node`. A graph can hold a name, but not a function as an argument.
BY_NAME: dict[str, Callable[..., Any]] = {}


def constants(values: Iterable[int]) -> tuple[int, ...]:
    """A graph is specialised on any that are symbols."""
    return tuple(map(int, values))


def same_tensor(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether a graph made both of one tensor: it wraps an input anew for each argument that holds it."""
    return (
        isinstance(a, FunctionalTensor)
        and isinstance(b, FunctionalTensor)
        and (a.from_functional() is b.from_functional())
    )


def outside_graphs(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        run = torch.compiler.disable(function) if is_dynamo_compiling() else function
        return run(*args, **kwargs)

    return call


def as_one_node(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.allow_in_graph`: the compiler does not read `function`, but runs it on `TRACED`."""
    name = f"{function.__module__}.{function.__name__}"
    BY_NAME[name] = function

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_dynamo_compiling():
            from ops.backend.runtime.node import call_by_name

            return cast(Result, call_by_name(name, *args, **kwargs))
        return function(*args, **kwargs)

    return call
