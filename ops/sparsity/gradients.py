"""The backward passes of sparsifying."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ops.backend.runtime.graphs import outside_graphs
from ops.backend.runtime.torch_private import gradient_shape
from ops.sparsity import matrix
from ops.sparsity.matrix import MASKING, Matrix, Pattern
from ops.sparsity.tensor import Sparse24Tensor, dense, wrapped


class Backward(NamedTuple):
    """What becomes of the incoming gradient."""

    sparse: bool
    factors: tuple[float, float] = MASKING  # where pruned, and where kept
    through_gelu: bool = False


MODES = {"24sparse": Backward(True), "24dense": Backward(False), "ste": Backward(False, (1.0, 1.0))}


class Sparsify(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, run: Callable[[Tensor], Any], pattern: Pattern | None, backward: Backward
    ) -> Tensor:
        """`run` gives a `Matrix`, or a dense tensor under `pattern`."""
        result = run(x)
        ctx.pattern, ctx.how = pattern or result.pattern, backward
        if isinstance(result, Matrix) and result.pattern.straight_through != bool(backward.factors[0]):
            result = result._replace(
                pattern=result.pattern._replace(straight_through=bool(backward.factors[0]))
            )
        if backward.through_gelu:
            ctx.save_for_backward(x)
        return wrapped(result)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return passed_back(gradient, ctx.pattern, ctx.how, *ctx.saved_tensors), None, None, None


def passed_back(gradient: Tensor, pattern: Pattern, how: Backward, x: Tensor | None = None) -> Tensor:
    """The gradient of what was sparsified. `x` is that tensor, if GELU followed."""
    return (_recorded_gradient if torch.is_grad_enabled() else _gradient)(gradient, pattern, how, x)


def accepts_sparse_gradient(node: Any) -> bool:
    """Whether autograd's `node` makes only dense gradients from a sparse one.

    A compiled backward pass cannot return a sparse gradient, so it makes one only for a product to take.
    """
    if node is None:
        return False
    if node.name() == "TBackward0":
        return accepts_sparse_gradient(node.next_functions[0][0])
    if node.name() != "AddmmBackward0":
        return bool(node.name() == "MmBackward0")
    of_bias, slot = node.next_functions[0]  # a bias of the product's own shape gets the gradient as it is
    return of_bias is None or gradient_shape(of_bias, slot) != gradient_shape(node, 0)


def _recorded_gradient(gradient: Tensor, pattern: Pattern, how: Backward, x: Tensor | None = None) -> Tensor:
    """For `create_graph`. It is dense, and scaling by the mask is its own adjoint."""
    gradient = gradient.to_dense().resolve_neg()
    if x is not None:
        gradient = torch.ops.aten.gelu_backward(gradient, x)
    how = Backward(False, how.factors if x is None else MASKING)
    scale = functools.partial(matrix.masked, pattern, factors=how.factors)
    return cast(Tensor, Sparsify.apply(gradient, scale, pattern, how))


def _gradient(gradient: Tensor, pattern: Pattern, how: Backward, x: Tensor | None = None) -> Tensor:
    if x is not None:
        held = matrix.under(pattern, dense(gradient), how.sparse, "gelu_backward", x)
        return Sparse24Tensor(held) if how.sparse else held.dense()
    if how.sparse:
        fits = isinstance(gradient, Sparse24Tensor) and gradient.matrix.pattern.same_as(pattern)
        return gradient if fits else Sparse24Tensor(matrix.under(pattern, dense(gradient), both=True))
    return dense(gradient) if how.factors == (1, 1) else matrix.masked(pattern, dense(gradient), how.factors)
