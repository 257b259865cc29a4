"""The operator on torch's own convolution."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ops.depthwise.geometry import Geometry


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
    return [
        (g.height, g.top, (g.filter_height - 1) * g.dilation_down + 1, g.stride_down),
        (g.width, g.left, (g.filter_width - 1) * g.dilation_across + 1, g.stride_across),
    ]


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
