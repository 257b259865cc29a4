"""`Sparse24Linear`'s products on the Hopper kernel, whose results are row-major as `nn.Linear`'s are.

cuSPARSELt's are column-major, which makes a sum with any other tensor take four times as long.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.torch_private import has_storage, in_forward_ad, only_accumulates
from ops.sparsity import api
from ops.sparsity.accumulation import UnmaskedGradient
from ops.sparsity.gradients import Backward, passed_back
from ops.sparsity.linear import formats
from ops.sparsity.linear.stored import Stored
from ops.sparsity.matrix import DTYPES, MASKING, Matrix


def linear(input: Tensor, weight: Tensor, packed: Matrix, bias: Tensor | None, how: Backward) -> Tensor:
    """The layer has checked the width. What the kernel cannot take goes through a `Sparse24Tensor`."""
    given, (outputs, inputs), dtype = [input] if bias is None else [input, bias], packed.shape, packed.dtype
    if _has_kernel(packed) and all(map(_is_plain, given)) and not in_forward_ad():
        if torch.is_autocast_enabled(packed.device.type):
            given = [one.to(dtype) if one.dtype in DTYPES else one for one in given]
        is_alike = {(one.dtype, one.device) for one in given} == {(dtype, packed.device)}
        if is_alike and input.numel() and (bias is None or bias.shape == (outputs,)):
            rows = given[0] if input.ndim == 2 else given[0].reshape(-1, inputs)
            result = cast(Tensor, _Product.apply(rows, weight, (packed, how), *given[1:]))
            return result if input.ndim == 2 else result.view(*input.shape[:-1], outputs)
    return functional.linear(input, _as_a_tensor(weight, packed, how), bias)


def _has_kernel(packed: Matrix) -> bool:
    return packed.device.type == "cuda" and formats.has_kernel(
        packed.device, "semi", packed.shape, packed.dtype, 0
    )


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and has_storage(tensor) and not is_traced(tensor)


def _as_a_tensor(weight: Tensor, packed: Matrix, how: Backward) -> Tensor:
    return api.recorded(weight, lambda _: packed, None, how)


def _multiplied(x: Tensor, packed: Matrix, bias: Tensor | None = None) -> Tensor:
    return formats.linear(x, Stored("semi", packed.shape, packed.dtype, 0, (packed.compressed(),)), bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, form: tuple[Matrix, Backward], *bias: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weight, ctx.form = weight, form
        return _multiplied(x, form[0], *bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [x], weight, (packed, how), needed = ctx.saved_tensors, ctx.weight, ctx.form, ctx.needs_input_grad
        is_usual = _is_plain(gradient) and not torch.is_grad_enabled()
        of_x: Tensor | None = None
        of_weight: Tensor | None = None
        if needed[0]:
            of_x = (
                _multiplied(gradient, packed.t())
                if is_usual
                else gradient @ _as_a_tensor(weight, packed, how)
            )
        if needed[1]:
            whole = gradient.t() @ x
            if is_usual and how.factors == MASKING and only_accumulates(ctx.next_functions[1][0], weight):
                of_weight = UnmaskedGradient(whole, packed.pattern)
            else:
                of_weight = passed_back(whole, packed.pattern, how)
        return of_x, of_weight, None, *[gradient.sum(0) if one else None for one in needed[3:]]
