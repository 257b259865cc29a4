"""The backward passes of sparsifying."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ops.backend.plans import outside_graphs
from ops.sparsity import matrix
from ops.sparsity.matrix import MASKING, Pattern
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
        if backward.through_gelu:
            ctx.save_for_backward(x)
        return wrapped(result)

    @staticmethod
    @outside_graphs
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient(gradient, ctx.pattern, ctx.how, *ctx.saved_tensors), None, None, None


def _gradient(gradient: Tensor, pattern: Pattern, how: Backward, x: Tensor | None = None) -> Tensor:
    if x is not None:
        held = matrix.under(pattern, dense(gradient), how.sparse, "gelu_backward", x)
        return Sparse24Tensor(held) if how.sparse else held.dense()
    if how.sparse:
        fits = isinstance(gradient, Sparse24Tensor) and gradient.matrix.pattern.same_as(pattern)
        return gradient if fits else Sparse24Tensor(matrix.under(pattern, dense(gradient), both=True))
    return dense(gradient) if how.factors == (1, 1) else matrix.masked(pattern, dense(gradient), how.factors)
