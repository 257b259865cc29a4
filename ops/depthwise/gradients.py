"""What autograd saves, and the backward pass. An eager call and the operator share both."""

from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.torch_private import has_storage
from ops.depthwise import launches, torch_form
from ops.depthwise.options import Options


class Convolution(torch.autograd.Function):
    """Its activation is a ReLU, or none."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        result = launches.forward(*inputs)
        save(ctx, inputs, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (result, *tensors), options, needed = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
        if options.activation not in ("", "relu"):
            raise NotImplementedError(f"a graph with a fused {options.activation} was made without gradients")
        if options.activation:
            gradient = torch.ops.aten.threshold_backward(gradient, result, 0)
        wanted, others = needed[:4], [None] * (len(needed) - 4)
        if torch.is_grad_enabled() or not has_storage(gradient):  # a second derivative, or `vmap`
            found = torch_form.gradients(gradient, *tensors, wanted, options)  # type: ignore[call-arg]
            return *found, *others
        if is_traced(gradient):
            given = torch.ops.opsweep.depthwise_conv2d_backward(gradient, *tensors, wanted, *options.flat())
        else:
            given = launches.backward(gradient, *tensors, wanted, options)  # type: ignore[call-arg]
        each = iter(given)
        return *[next(each) if is_wanted else None for is_wanted in wanted], *others


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, scale, _, *options = inputs
    ctx.options = options[0] if isinstance(options[0], Options) else Options.from_flat(*options)
    ctx.save_for_backward(output if ctx.options.activation else None, x, weight, scale)
