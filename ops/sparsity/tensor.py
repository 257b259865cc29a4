"""The tensor subclass, and how torch reaches its operations."""

import contextlib
import math
from collections.abc import Callable, Sequence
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
    refuse_as_data_of_others,
    torch_function,
)
from ops.sparsity.matrix import Matrix, Pattern, has_right_parts
from ops.sparsity.product import Operand

aten = torch.ops.aten
# How autograd takes over a leaf's first gradient.
_STORING = aten.detach.default, aten.clone.default
# What stands for torch's functions and for its operators. operations.py fills them.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Tensor]] = {}


class Sparse24Tensor(Tensor):
    """A matrix with at most two values in each group of four. `sparsify24` makes one.

    In any other rank, it is a view of the matrix whose rows are those of its last dimension.
    """

    matrix: Matrix

    @staticmethod
    def __new__(cls, held: Matrix, *, shape: Sequence[int] = ()) -> "Sparse24Tensor":
        rows, cols = held.shape
        strides = None if len(shape) not in (0, 2) else (1, rows) if held.pattern.flipped else (cols, 1)
        tensor: Sparse24Tensor = make_wrapper_subclass(
            cls, shape or (rows, cols), strides, dtype=held.dtype, device=held.device
        )
        tensor.matrix = held
        return tensor

    def __init__(self, held: Matrix, *, shape: Sequence[int] = ()) -> None:
        pass

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """In tensors and plain values, which `torch.load` takes by default."""
        (pattern, forms), is_parameter = self.matrix, isinstance(self, torch.nn.Parameter)
        return _rebuilt, (tuple(pattern), forms, tuple(self.shape), self.requires_grad, is_parameter)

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
        return ["_masks", "_first", "_second"][: 1 + len(forms)], tuple(pattern[3:])

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], rest: Any, shape: Any, strides: Any
    ) -> "Sparse24Tensor":
        (masks, *forms), sides = parts.values(), (math.prod(shape[:-1]), shape[-1])
        rows, cols = sides[::-1] if rest[1] else sides
        return Sparse24Tensor(Matrix(Pattern(masks, rows, cols, *rest), forms), shape=shape)

    def __coerce_tangent_metadata__(self) -> Tensor:
        """A graph that returns this tensor expects a dense gradient, which torch asks for its parts."""
        tangent = self.matrix.forms[0].new_empty(self.shape)
        vars(tangent)["__tensor_flatten__"] = lambda: ([], None)
        return tangent

    def __coerce_same_metadata_as_tangent__(self, rest: Any, kind: type | None = None) -> Tensor:
        return dense(self)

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


def _rebuilt(
    pattern: tuple[Any, ...],
    forms: list[Tensor],
    shape: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> Tensor:
    """The kernels trust the sizes of the parts."""
    held = Matrix(Pattern(*pattern), forms)
    if not has_right_parts(held) or (math.prod(shape[:-1]), shape[-1]) != held.shape:
        raise ValueError("the stored Sparse24Tensor is damaged: its parts do not fit its shape")
    tensor = Sparse24Tensor(held, shape=shape)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([_rebuilt])
refuse_as_data_of_others().append(Sparse24Tensor)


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
    return copy.copy_(dense(argument))


def wrapped(held: Operand) -> Tensor:
    return Sparse24Tensor(held) if isinstance(held, Matrix) else held


def operand(tensor: Tensor) -> Operand:
    return tensor.matrix if isinstance(tensor, Sparse24Tensor) and tensor.ndim == 2 else dense(tensor)


def dense(tensor: Tensor) -> Tensor:
    """It may share the tensor's memory."""
    if not isinstance(tensor, Sparse24Tensor):
        return _resolved(tensor)
    return tensor.matrix.dense() if tensor.ndim == 2 else tensor.matrix.dense().reshape(tensor.shape)


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg() if tensor.is_neg() else tensor


class _ToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Sparse24Tensor) -> Tensor:
        result = dense(tensor)
        if tensor.matrix.dtype == torch.float32 or not result.is_contiguous():
            return result.clone(memory_format=torch.contiguous_format)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
