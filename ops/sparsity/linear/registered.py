"""The product as one of torch's operators, which autograd, `torch.compile` and tracing can record."""

from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.graphs import operator_kernel
from ops.sparsity.linear.formats import FORMATS, linear
from ops.sparsity.linear.stored import Stored


@torch.library.custom_op("opsweep::sparse_linear", mutates_args=())
@operator_kernel
def sparse_linear(
    x: Tensor, bias: Tensor | None, parts: list[Tensor], kind: str, outputs: int, size: int
) -> Tensor:
    stored = Stored(kind, (outputs, x.shape[1]), x.dtype, size, tuple(parts))
    return linear(x, stored, bias).contiguous()


@torch.library.custom_op("opsweep::sparse_weight_to_dense", mutates_args=())
@operator_kernel
def _dense(like: Tensor, parts: list[Tensor], kind: str, inputs: int, size: int) -> Tensor:
    return (
        FORMATS[kind]
        .dense(Stored(kind, (like.shape[1], inputs), like.dtype, size, tuple(parts)))
        .contiguous()
    )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, parts, kind, _, size = inputs
    ctx.save_for_backward(*parts)
    ctx.rest, ctx.needed = (
        (kind, x.shape[1], size),
        (x.requires_grad, bias is not None and bias.requires_grad),
    )


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """The rounding of int8 inputs counts as the identity."""
    parts, (for_x, for_bias) = list(ctx.saved_tensors), ctx.needed
    of_x = gradient @ _dense(gradient.detach(), parts, *ctx.rest) if for_x else None
    return of_x, gradient.sum(0) if for_bias else None, [None] * len(parts), None, None, None


sparse_linear.register_fake(lambda x, bias, parts, kind, outputs, size: x.new_empty(x.shape[0], outputs))
sparse_linear.register_autograd(_backward, setup_context=_setup_context)
_dense.register_fake(lambda like, parts, kind, inputs, size: like.new_empty(like.shape[1], inputs))
