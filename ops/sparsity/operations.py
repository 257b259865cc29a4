"""The operations that a `Sparse24Tensor` supports."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from ops.backend.runtime.graphs import as_a_view_of
from ops.backend.runtime.torch_private import TO_COPY, UNSAFE_VIEW
from ops.sparsity import matrix
from ops.sparsity.matrix import Matrix
from ops.sparsity.product import Operand, has_cores, product
from ops.sparsity.tensor import FUNCTIONS, OPERATORS, Sparse24Tensor, dense, operand

aten = torch.ops.aten


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim == 1:
        return _linear(input, weight[None], bias).squeeze(-1)
    if input.ndim != 2:
        if bias is not None and bias.ndim > 1:
            return _linear(input, weight).add_(bias)
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        return _linear(rows, weight, bias).view(*input.shape[:-1], weight.shape[0])
    held = weight.matrix if isinstance(weight, Sparse24Tensor) else None
    if held is None or not has_cores(held) or input.shape[1] != held.shape[1]:
        return functional.linear(input, weight, bias)
    # Transposing the dense operands saves a dispatch to Python.
    if bias is None:
        return torch.mm(weight, input.t()).t()
    return torch.addmm(bias.unsqueeze(1) if bias.ndim == 1 else bias.t(), weight, input.t()).t()


def _matmul(input: Tensor, other: Tensor, out: Tensor | None = None) -> Tensor:
    a, b = input, other
    if out is not None:
        raise NotImplementedError("a product with a Sparse24Tensor takes no out")
    if not (a.ndim and b.ndim):
        raise ValueError("a Sparse24Tensor has no matrix product with a scalar: use *")
    if a.ndim == b.ndim == 2:
        return torch.mm(a, b)
    if isinstance(b, Sparse24Tensor) or b.ndim == 2:
        return _linear(a, b.t())
    return _linear(b, a) if b.ndim == 1 else _linear(b.mT, a).mT


def _checked_product(a: Operand, b: Operand, bias: Tensor | None) -> Tensor:
    left, right, dtype, device = a.shape, b.shape, a.dtype, a.device
    if len(left) != 2 or len(right) != 2 or left[1] != right[0]:
        raise ValueError(f"matrices of the shapes {list(left)} and {list(right)} cannot be multiplied")
    for other in (b, bias):
        if other is not None and (other.dtype != dtype or other.device != device):
            name = "the other matrix" if other is b else "the bias"
            raise ValueError(f"one matrix is {dtype} on {device}, and {name} {other.dtype} on {other.device}")
    return product(a, b, bias)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1:
        return _checked_product(operand(a), operand(b), dense(bias))
    result = _checked_product(operand(a), operand(b), None).mul_(alpha)
    return result.add_(dense(bias), alpha=beta) if beta else result


def _pointwise(operator: Any, *args: Any, **kwargs: Any) -> Sparse24Tensor:
    """A dense operand is given the pattern first. The operator's tensors come before its scalars."""
    first = next(arg for arg in args if isinstance(arg, Sparse24Tensor))
    tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.ndim]
    matrices = [_with_pattern_of(first, tensor) for tensor in tensors]

    def of_values(*values: Tensor, **out: Tensor) -> Tensor:
        each = iter(values)
        given = [next(each) if isinstance(arg, Tensor) and arg.ndim else arg for arg in args]
        if out and "grad_input" in operator.overloads():
            return cast(Tensor, operator(*given, **kwargs, grad_input=out["out"]))
        return cast(Tensor, operator(*given, **kwargs, **out))

    return Sparse24Tensor(matrix.mapped(of_values, matrices), shape=first.shape)


def _activation_backward(operator: Any, gradient: Tensor, x: Tensor, **kwargs: Any) -> Tensor:
    """These activations have a slope at zero, which only a straight-through gradient needs."""
    if isinstance(x, Sparse24Tensor) and x.matrix.pattern.straight_through:
        return cast(Tensor, operator(dense(gradient), dense(x), **kwargs))
    return _pointwise(operator, gradient, x, **kwargs)


def _power(tensor: Sparse24Tensor, exponent: float) -> Sparse24Tensor:
    if not exponent > 0:
        raise NotImplementedError(
            f"the power {exponent} of a Sparse24Tensor is dense: call .to_dense() first"
        )
    return _pointwise(aten.pow, tensor, exponent)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """It draws what dropout of the dense tensor would, and is never in place."""
    ones = torch.ones(input.shape if training and p else (), dtype=input.dtype, device=input.device)
    factors = functional.dropout(ones, p, training)
    return input * factors if training and p else input


def _with_pattern_of(first: Sparse24Tensor, tensor: Tensor) -> Matrix:
    if (tensor.dtype, tensor.device) != (first.dtype, first.device):
        raise ValueError(
            f"one operand is {first.dtype} on {first.device}, and another {tensor.dtype} on {tensor.device}"
        )
    if not isinstance(tensor, Sparse24Tensor):
        sides = zip(tensor.shape[::-1], first.shape[::-1], strict=False)
        if tensor.ndim > first.ndim or any(side not in (1, own) for side, own in sides):
            raise ValueError(
                f"an operand of the shape {list(tensor.shape)} does not broadcast to the Sparse24Tensor's "
                f"{list(first.shape)}: call .to_dense() first"
            )
        held, whole = first.matrix, tensor.resolve_neg().expand(first.shape)
        return matrix.under(held.pattern, whole.reshape(held.shape), len(held.forms) == 2)
    if tensor.shape != first.shape or not tensor.matrix.pattern.same_as(first.matrix.pattern):
        raise ValueError("the operands have different patterns: use sparsify24_like, or .to_dense()")
    return tensor.matrix


def _add(a: Any, b: Any, alpha: float = 1) -> Tensor:
    if isinstance(a, Sparse24Tensor) and isinstance(b, Sparse24Tensor):
        return _pointwise(aten.add, a, b, alpha=alpha)
    return torch.add(*(dense(one) if isinstance(one, Tensor) else one for one in (a, b)), alpha=alpha)


def _into_dense(operator: Any, target: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(target, Sparse24Tensor):
        raise NotImplementedError("a Sparse24Tensor cannot be changed in place")
    return cast(Tensor, operator(target, dense(other), *args, **kwargs))


def _set(target: Tensor, source: Tensor) -> Tensor:
    """As removing a parametrisation does."""
    return target.set_(source.clone(memory_format=torch.contiguous_format))  # type: ignore[call-overload,no-any-return]


def _sum(tensor: Sparse24Tensor, dims: list[int] | None = None, keep: bool = False, **dtype: Any) -> Tensor:
    """A bias's gradient is a product with ones, which reads the compressed form."""
    held = tensor.matrix
    if dims is None or dims != [0] or tensor.ndim != 2 or dtype.get("dtype"):
        return dense(tensor).sum(dims, keep, **dtype)
    sums = product(held.forms[0].new_ones(8, held.shape[0]), held)
    return (sums[:1] if keep else sums[0]).clone(memory_format=torch.contiguous_format)


def _view(tensor: Sparse24Tensor, shape: Sequence[int]) -> Sparse24Tensor:
    """The last dimension stays. A transpose keeps its shape."""
    size = torch.empty(tensor.shape, device="meta").view(shape).shape
    if size[-1:] != tensor.shape[-1:] or (tensor.matrix.pattern.flipped and size != tensor.shape):
        raise NotImplementedError(
            f"a Sparse24Tensor cannot take the shape {list(shape)}: call .to_dense() first"
        )
    return _alias(tensor, tensor.matrix, size)


def _alias(base: Sparse24Tensor, held: Matrix, shape: Sequence[int] = ()) -> Sparse24Tensor:
    with as_a_view_of(base):
        return Sparse24Tensor(held, shape=shape)


def _transpose(tensor: Sparse24Tensor, first: int = 0, second: int = 1) -> Sparse24Tensor:
    if tensor.ndim != 2:
        raise NotImplementedError(
            "only a Sparse24Tensor that is a matrix has a transpose: call .to_dense() first"
        )
    if not (-2 <= first < 2 and -2 <= second < 2):
        raise IndexError(f"a matrix has no dimensions {first} and {second} to exchange")
    return _alias(tensor, tensor.matrix if first % 2 == second % 2 else tensor.matrix.t())


def _permute(tensor: Sparse24Tensor, dims: Sequence[int]) -> Sparse24Tensor:
    if tensor.ndim == 2 and sorted(dim + 2 * (dim < 0) for dim in dims) != [0, 1]:
        raise ValueError(f"dims must name each of a matrix's two dimensions once, not {list(dims)}")
    return _transpose(tensor, 0, dims[0])


def _set_data(tensor: Sparse24Tensor, other: Tensor) -> None:
    """torch replaces only the shape, dtype and device. `Module.to` converts a parameter this way."""
    if not isinstance(other, Sparse24Tensor):
        raise TypeError("the data of a Sparse24Tensor must be a Sparse24Tensor: use sparsify24 on it")
    tensor.data, tensor.matrix = other, other.matrix


def _copy(tensor: Sparse24Tensor, dtype: Any = None, device: Any = None, **layout: Any) -> Sparse24Tensor:
    held, dtype = tensor.matrix, dtype or tensor.dtype
    if dtype not in matrix.DTYPES:
        raise TypeError(f"a Sparse24Tensor cannot be {dtype}: call .to_dense() first")
    pattern = held.pattern._replace(masks=held.pattern.masks.to(device))
    if dtype == held.dtype:
        return Sparse24Tensor(
            Matrix(pattern, [form.to(device, copy=True) for form in held.forms]), shape=tensor.shape
        )
    return Sparse24Tensor(
        matrix.under(pattern, held.dense().to(device, dtype), both=True), shape=tensor.shape
    )


FUNCTIONS |= {
    inspect.getattr_static(Tensor, "data").__set__: _set_data,
    functional.linear: _linear,
    functional.dropout: _dropout,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
}
_POINTWISE = (
    *(aten.relu.default, aten.gelu.default, aten.silu.default, aten.mul.Tensor, aten.mul.Scalar),
    aten.threshold_backward.default,
)
_WITH_SLOPES = aten.gelu_backward.default, aten.silu_backward.default
OPERATORS |= {
    aten.mm.default: lambda a, b: _checked_product(operand(a), operand(b), None),
    aten.addmm.default: _addmm,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.detach.default: lambda tensor: _alias(tensor, tensor.matrix, tensor.shape),
    aten.view.default: _view,
    UNSAFE_VIEW: _view,
    aten.clone.default: _copy,
    TO_COPY: _copy,
    aten.add.Tensor: _add,
    aten.add_.Tensor: functools.partial(_into_dense, aten.add_.Tensor),
    aten.copy_.default: functools.partial(_into_dense, aten.copy_.default),
    aten.set_.source_Tensor: functools.partial(_into_dense, _set),
    aten.pow.Tensor_Scalar: _power,
    **{one: functools.partial(_activation_backward, one.overloadpacket) for one in _WITH_SLOPES},
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    **{one: functools.partial(_pointwise, one.overloadpacket) for one in _POINTWISE},
}
