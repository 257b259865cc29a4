"""The tensor subclass, and how torch reaches its operations."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ops.backend.runtime.graphs import outside_graphs
from ops.backend.runtime.torch_private import (
    ACCUMULATE_GRAD,
    TRACED,
    current_autograd_node,
    is_mutating,
    make_wrapper_subclass,
    torch_function,
)
from ops.sparsity.matrix import Matrix, Pattern
from ops.sparsity.product import Operand

aten = torch.ops.aten
# How autograd takes over a leaf's first gradient.
_STORING = aten.detach.default, aten.clone.default
# What stands for torch's functions and for its operators. operations.py fills them.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Tensor]] = {}


class Sparse24Tensor(Tensor):
    """A matrix with at most two values in each group of four. `sparsify24` makes one."""

    matrix: Matrix

    @staticmethod
    def __new__(cls, held: Matrix) -> "Sparse24Tensor":
        rows, cols = shape = held.shape
        strides = (1, rows) if held.pattern.flipped else (cols, 1)
        tensor: Sparse24Tensor = make_wrapper_subclass(
            cls, shape, strides, dtype=held.dtype, device=held.device
        )
        tensor.matrix = held
        return tensor

    def __init__(self, held: Matrix) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sparse24Tensor(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @outside_graphs
    def to_dense(self) -> Tensor:  # type: ignore[override]
        """A new row-major tensor, through which gradients flow."""
        return cast(Tensor, _ToDense.apply(self))

    # `torch.compile` takes the tensor apart by the names of these three.
    _masks = property(lambda self: self.matrix.pattern.masks)
    _first = property(lambda self: self.matrix.forms[0])
    _second = property(lambda self: self.matrix.forms[1])

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        pattern, forms = self.matrix
        return ["_masks", "_first", "_second"][: 1 + len(forms)], (pattern.two_way, pattern.flipped)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], rest: Any, shape: Any, strides: Any
    ) -> "Sparse24Tensor":
        (masks, *forms), (two_way, flipped) = parts.values(), rest
        rows, cols = shape[::-1] if flipped else shape
        return Sparse24Tensor(Matrix(Pattern(masks, rows, cols, two_way, flipped), forms))

    def __coerce_tangent_metadata__(self) -> Tensor:
        """A graph that returns this tensor expects a dense gradient, which torch asks for its parts."""
        tangent = self.matrix.forms[0].new_empty(self.shape)
        vars(tangent)["__tensor_flatten__"] = lambda: ([], None)
        return tangent

    def __coerce_same_metadata_as_tangent__(self, rest: Any, kind: type | None = None) -> Tensor:
        return self.matrix.dense()

    __torch_function__ = classmethod(outside_graphs(torch_function(FUNCTIONS)))

    @classmethod
    @outside_graphs
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        node, kwargs = current_autograd_node(), kwargs or {}
        if node is None or (is_mutating(func) and isinstance(args[0], Sparse24Tensor)):
            return _sparsely(func, args, kwargs)
        # A backward pass cannot call `to_dense`, and optimisers need a leaf's gradient dense.
        if not (func in _STORING and node.name() == ACCUMULATE_GRAD):
            with contextlib.suppress(NotImplementedError, ValueError):
                result = _sparsely(func, args, kwargs)
                # This may be the gradient of a graph's dense input, which must not be sparse.
                leaves = func is aten.mul.Tensor and type(result.matrix.forms[0]) in TRACED
                return dense(result) if leaves else result
        args, kwargs = map_aggregate((args, kwargs), _dense_copy)
        return func(*args, **kwargs)


def _sparsely(func: Any, args: Any, kwargs: Any) -> Any:
    if operator := OPERATORS.get(func):
        return operator(*args, **kwargs)
    # Inference mode skips the step that takes composite operators apart.
    if (result := func.decompose(*args, **kwargs)) is NotImplemented:
        raise NotImplementedError(f"a Sparse24Tensor does not support {func}: call .to_dense() first")
    return result


def _dense_copy(argument: Any) -> Any:
    """Of a sparse tensor, with the same strides, on which autograd's views depend."""
    if not isinstance(argument, Sparse24Tensor):
        return argument
    copy = torch.empty_strided(
        argument.shape, argument.stride(), dtype=argument.dtype, device=argument.device
    )
    return copy.copy_(argument.matrix.dense())


def wrapped(held: Operand) -> Tensor:
    return Sparse24Tensor(held) if isinstance(held, Matrix) else held


def operand(tensor: Tensor) -> Operand:
    return tensor.matrix if isinstance(tensor, Sparse24Tensor) else _resolved(tensor)


def dense(tensor: Tensor) -> Tensor:
    """It may share the tensor's memory."""
    return tensor.matrix.dense() if isinstance(tensor, Sparse24Tensor) else _resolved(tensor)


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg() if tensor.is_neg() else tensor


class _ToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Sparse24Tensor) -> Tensor:
        result = tensor.matrix.dense()
        if tensor.matrix.dtype == torch.float32 or not result.is_contiguous():
            return result.clone(memory_format=torch.contiguous_format)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
