"""What autograd saves, and the backward pass. An eager call and the operator share both."""

from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.torch_private import has_storage
from ops.depthwise import launches, torch_form
from ops.depthwise.options import Options


class Convolution(torch.autograd.Function):
    """Its activation is a ReLU, or none.

    The float32 tensor that the input was cast from may follow the options. The first derivative then goes
    straight to that, and only the smaller cast is saved.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, scale, shift, options = inputs[:5]
        if options.autocast:  # torch saves the cast too, so the parameter may change before the backward pass
            ctx.uncast, weight = weight, launches.cast_filters(weight, options)
        result = launches.forward(x, weight, scale, shift, options)
        save(ctx, (x, weight, scale, shift, options), result)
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
            x, weight, scale = tensors
            weight = ctx.uncast.to(x.dtype) if options.autocast else weight
            return *torch_form.gradients(gradient, x, weight, scale, wanted, options), *others
        is_wide = bool(options.autocast) and len(needed) > 5
        if is_traced(gradient):
            given = torch.ops.opsweep.depthwise_conv2d_backward(gradient, *tensors, wanted, *options.flat())
        else:
            given = launches.backward(gradient, *tensors, wanted, options, is_wide)  # type: ignore[call-arg]
        each = iter(given)
        of_x, *of_parameters = (next(each) if is_wanted else None for is_wanted in wanted)
        return (None, *of_parameters, None, of_x) if is_wide else (of_x, *of_parameters, *others)


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, scale, _, *options = inputs
    ctx.options = options[0] if isinstance(options[0], Options) else Options.from_flat(*options)
    ctx.save_for_backward(output if ctx.options.activation else None, x, weight, scale)
