"""The backward pass, on torch's own kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ops.depthwise import torch_form
from ops.depthwise.geometry import Geometry
from ops.depthwise.options import Options

# Takes the input, the weight, and any scale and shift.
Convolve = Callable[[tuple[Tensor, ...], Options], Tensor]


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, unrecorded: Convolve, recorded: Convolve, options: Options, *tensors: Tensor
    ) -> Tensor:
        result = unrecorded(tensors, options)
        ctx.recorded, ctx.options = recorded, options
        ctx.save_for_backward(result if options.relu else None, *tensors)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        return None, None, None, *gradients(gradient, ctx.saved_tensors, ctx.options, needed, ctx.recorded)


def gradients(
    gradient: Tensor, saved: Sequence[Tensor], options: Options, needed: Sequence[bool], convolve: Convolve
) -> tuple[Tensor | None, ...]:
    """Those of the call's tensors. In `saved` they follow the result, which only a ReLU needs."""
    result, x, weight, *columns = saved
    geometry = options.geometry(x, weight)
    others = (0, 1, 2) if geometry.channels_last else (0, 2, 3)
    if options.relu:
        gradient = torch.ops.aten.threshold_backward(gradient, result, 0)

    of_columns: list[Tensor | None] = [None] * len(columns)
    if options.shifted and needed[-1]:
        of_columns[-1] = gradient.sum(others)
    if options.scaled:
        if needed[2]:  # the forward pass never stored the plain convolution
            plain = convolve((x, weight), options._replace(scaled=False, shifted=False, relu=False))
            of_columns[0] = (gradient * plain).sum(others)
        gradient = gradient * (columns[0] if geometry.channels_last else columns[0][:, None, None])
    return *_of_convolution(gradient, x, weight, geometry, needed[:2]), *of_columns


def _of_convolution(
    gradient: Tensor, x: Tensor, weight: Tensor, g: Geometry, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    if not (gradient.numel() and x.numel()):
        return torch.zeros_like(x), torch.zeros_like(weight)
    image, filters = torch_form.as_torch(x, weight, g)
    padded, padding = torch_form.padded(image, g)
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        gradient.permute(0, 3, 1, 2) if g.channels_last else gradient, padded, filters, None,
        (g.stride_down, g.stride_across), padding, (g.dilation_down, g.dilation_across),
        False, (0, 0), g.channels, (*needed, False),
    )  # fmt: skip
    if needed[0]:
        if padded is not image:
            of_x = of_x[:, :, g.top : g.top + g.height, g.left : g.left + g.width]
        of_x = of_x.permute(0, 2, 3, 1) if g.channels_last else of_x
    if needed[1]:
        of_weight = of_weight[:, 0].unflatten(0, (g.channels, g.multiplier))
        of_weight = of_weight.permute(2, 3, 0, 1) if g.channels_last else of_weight
    return of_x if needed[0] else None, of_weight if needed[1] else None
