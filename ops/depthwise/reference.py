"""The definition, a tap at a time, in float64. It shares nothing with the kernels, not even the padding."""

import itertools
from typing import Any

import torch
from torch import Tensor


def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    *,
    stride: Any = 1,
    padding: Any = "SAME",
    dilation: Any = 1,
    layout: str = "NCHW",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    if last := layout.upper() == "NHWC":
        x, weight = x.permute(0, 3, 1, 2), weight.permute(2, 3, 0, 1)
    strides, dilations = _repeated(stride, 2), _repeated(dilation, 2)
    reaches = [(taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilations, strict=True)]
    (top, bottom), (left, right) = (
        _pads(padding, axis, x.shape[2 + axis], reaches[axis], strides[axis]) for axis in (0, 1)
    )
    padded = torch.nn.functional.pad(x.double(), (left, right, top, bottom))
    rows, cols = (padded.shape[2 + axis] - reaches[axis] + 1 for axis in (0, 1))

    result = padded.new_zeros(len(x), *weight.shape[:2], -(-rows // strides[0]), -(-cols // strides[1]))
    for a, b in itertools.product(*map(range, weight.shape[2:])):
        row, col = a * dilations[0], b * dilations[1]
        under_tap = padded[:, :, None, row : row + rows : strides[0], col : col + cols : strides[1]]
        result.addcmul_(under_tap, weight[:, :, a, b, None, None].double())
    result = result.flatten(1, 2)
    if scale is not None:
        result = result * scale[:, None, None]
    if shift is not None:
        result = result + shift[:, None, None]
    if relu:
        result = result.relu()
    return result.permute(0, 2, 3, 1) if last else result


def _repeated(value: Any, count: int) -> list[int]:
    return list(itertools.islice(itertools.cycle([value] if isinstance(value, int) else value), count))


def _pads(padding: Any, axis: int, side: int, reach: int, stride: int) -> tuple[int, int]:
    if padding == "SAME":
        after = (reach - 1) // 2
        return reach - 1 - after, after
    if padding == "TF_SAME":
        total = max((-(-side // stride) - 1) * stride + reach - side, 0)
        return total // 2, (total + 1) // 2
    before, after = _repeated(0 if padding == "VALID" else padding, 4)[axis::2]
    return before, after
