"""The public function."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ops.backend.runtime.checks import FLOATS, dense, one_of
from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.torch_private import in_forward_ad
from ops.depthwise import launches
from ops.depthwise.activations import IN_TORCH
from ops.depthwise.geometry import Padding, Pair, is_channels_last
from ops.depthwise.gradients import Convolution
from ops.depthwise.options import Options
from ops.depthwise.tiling import checked


def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    *,
    stride: Pair = 1,
    padding: Padding = "SAME",
    dilation: Pair = 1,
    layout: str = "NCHW",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    relu: bool = False,
    activation: str | None = None,
    tile_rows: int | None = None,
    tile_cols: int | None = None,
    tile_channels: int | None = None,
    unroll: int | None = None,
) -> Tensor:
    """Convolves each channel of `x` with M filters of its own, then scales, shifts and activates.

    In the layout "NCHW" `weight` is `(C, M, KH, KW)`, and in "NHWC" it is `(KH, KW, C, M)`. Output channel
    `c * M + m` reads channel `c`, and has its own entry of `scale` and of `shift`. `padding` is "SAME" (TVM's
    rule), "TF_SAME" (TensorFlow's), "VALID", or one, two or four counts: top, left, bottom, right.

    `activation` is "relu", "relu6", "silu", "gelu" or "hardswish", and `relu=True` is the first of those.
    The last four arguments replace the tuned tiles of the kernels, and never change the result.
    """
    tensors = x, weight, scale, shift
    for name, tensor in zip(("x", "weight", "scale", "shift"), tensors, strict=True):
        if not isinstance(tensor, Tensor) and (tensor is not None or name in ("x", "weight")):
            dense(name, cast(Tensor, tensor), FLOATS)
    if relu is not False and one_of("relu", relu, (False, True)):
        if activation not in (None, "relu"):
            raise ValueError(f"relu=True cannot go with activation={activation!r}")
        activation = "relu"
    elif activation is not None:
        activation = one_of("activation", activation, IN_TORCH)
    options = Options(
        tuple(stride) if type(stride) is list else stride,
        tuple(padding) if type(padding) is list else padding,
        tuple(dilation) if type(dilation) is list else dilation,
        layout, has_channels_last(x) and not is_channels_last(layout), activation or "",
        (tile_rows, tile_cols, tile_channels, unroll),
    )  # fmt: skip
    return convolve(tensors, options)


def has_channels_last(x: Tensor) -> bool:
    """Whether it is in torch's memory format of that name, or is a slice of such a tensor."""
    return x.ndim == 4 and x.layout is torch.strided and not x.is_contiguous() and x.stride(1) == 1


def convolve(tensors: Sequence[Any], options: Options) -> Tensor:
    """`tensors` are the input, the weight, the scale and the shift. The last two may be None."""
    is_eager = not (in_forward_ad() or is_traced(tensors[0]))
    if torch.is_autocast_enabled(device := "cuda" if tensors[0].is_cuda else "cpu"):
        dtype = torch.get_autocast_dtype(device)
        if is_eager and _can_cast_later(dtype, *tensors):
            options = Options(*options[:-1], dtype)
        else:
            tensors = autocast(tensors, device)
    recorded = torch.is_grad_enabled() and any([one is not None and one.requires_grad for one in tensors])  # noqa: C419
    if recorded and options.activation not in ("", "relu"):  # whose gradient needs the value before it
        return IN_TORCH[options.activation](convolve(tensors, options._replace(activation="")))
    if is_eager and not recorded:
        return launches.forward(tensors[0], tensors[1], tensors[2], tensors[3], options)
    # The function has no forward derivative, and says so, where a plain call would drop a tangent.
    if not (is_eager or in_forward_ad()):
        checked(*options.tile)
        return cast(Tensor, torch.ops.opsweep.depthwise_conv2d(*tensors, *options.flat()))
    if options.autocast not in (None, tensors[0].dtype):
        return cast(
            Tensor, Convolution.apply(tensors[0].to(options.autocast), *tensors[1:], options, tensors[0])
        )
    return cast(Tensor, Convolution.apply(*tensors, options))


def _can_cast_later(
    dtype: torch.dtype, x: Tensor, weight: Tensor, scale: Tensor | None, shift: Tensor | None
) -> bool:
    """Whether it is a usual layer, whose casts can be part of copies and kernels that it needs anyway."""
    has_floats = weight.dtype is torch.float32 and (shift is None or shift.dtype is torch.float32)
    is_usual = has_floats and scale is None and weight.ndim == 4 and weight.layout is torch.strided
    return is_usual and x.dtype in (dtype, torch.float32) and dtype.itemsize == 2


def autocast(tensors: Sequence[Any], device: str) -> list[Any]:
    """As autocast treats the arguments of `conv2d`."""
    dtype = torch.get_autocast_dtype(device)
    return [one.to(dtype) if one is not None and one.dtype in FLOATS[:3] else one for one in tensors]
