"""The operator on torch's own convolution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ops.depthwise.geometry import Geometry
from ops.depthwise.options import Options


def as_torch(x: Tensor, weight: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Both with `conv2d`'s axes. In NHWC, `x` is a view in the channels-last format."""
    if geometry.channels_last:
        x, weight = x.permute(0, 3, 1, 2), weight.permute(2, 3, 0, 1)
    return x, weight.flatten(0, 1)[:, None]


def padded(x: Tensor, geometry: Geometry) -> tuple[Tensor, tuple[int, int]]:
    """`conv2d`'s input and its `padding`. Only padding that it cannot express is a copy."""
    g = geometry
    even = [(side + 2 * pad - reach) // stride + 1 for side, pad, reach, stride in _axes(g)]
    if even == [g.out_height, g.out_width]:
        return x, (g.top, g.left)
    return functional.pad(x, (g.left, g.right, g.top, g.bottom)), (0, 0)


def _axes(g: Geometry) -> list[tuple[int, int, int, int]]:
    down, across = g.reach()
    return [(g.height, g.top, down, g.stride_down), (g.width, g.left, across, g.stride_across)]


def gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    needed: Sequence[bool],
    options: Options,
) -> list[Tensor | None]:
    """The `needed` ones of `x`, `weight`, `scale` and the shift. They have gradients themselves."""
    g = options._replace(channels_last=False).geometry(x, weight)
    gradient = gradient.permute(0, 3, 1, 2) if g.channels_last else gradient
    of_shift = gradient.sum((0, 2, 3)) if needed[3] else None
    if not (gradient.numel() and x.numel()):
        found = [torch.zeros_like(x), torch.zeros_like(weight), x.new_zeros(g.out_channels), of_shift]
        return [one if is_needed else None for one, is_needed in zip(found, needed, strict=True)]
    image, filters = as_torch(x, weight, g)
    whole, padding = padded(image, g)
    placement = (g.stride_down, g.stride_across), padding, (g.dilation_down, g.dilation_across)
    of_scale = None
    if needed[2]:
        of_scale = (gradient * functional.conv2d(whole, filters, None, *placement, g.channels)).sum((0, 2, 3))
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        gradient if scale is None else gradient * scale[:, None, None], whole, filters, None, *placement,
        False, (0, 0), g.channels, (*needed[:2], False),
    )  # fmt: skip
    if needed[0]:
        if whole is not image:
            of_x = of_x[:, :, g.top : g.top + g.height, g.left : g.left + g.width]
        of_x = of_x.permute(0, 2, 3, 1) if g.channels_last else of_x
    if needed[1]:
        of_weight = of_weight.reshape(g.channels, g.multiplier, g.filter_height, g.filter_width)
        of_weight = of_weight.permute(2, 3, 0, 1) if g.channels_last else of_weight
    return [of_x if needed[0] else None, of_weight if needed[1] else None, of_scale, of_shift]


def prepared(
    x: Tensor, weight: Tensor, scale: Tensor | None, shift: Tensor | None, relu: bool, geometry: Geometry
) -> Callable[[], Tensor]:
    """Puts the filter in the input's memory format, so that no call converts anything."""
    x, weight = as_torch(x, weight, geometry)
    memory_format = torch.channels_last if geometry.channels_last else torch.contiguous_format
    weight = torch.empty_like(weight, memory_format=memory_format).copy_(weight)
    columns = [] if scale is None or shift is None else [scale[:, None, None], shift[:, None, None]]
    return functools.partial(_fused, x, weight, columns, relu, geometry)


def _fused(x: Tensor, weight: Tensor, columns: list[Any], relu: bool, g: Geometry) -> Tensor:
    x, padding = padded(x, g)
    stride, dilation = (g.stride_down, g.stride_across), (g.dilation_down, g.dilation_across)
    result = functional.conv2d(x, weight, None, stride, padding, dilation, g.channels)
    if columns:
        result = torch.addcmul(columns[1], result, columns[0])
    if relu:
        result = result.relu_()
    return result.permute(0, 2, 3, 1) if g.channels_last else result
