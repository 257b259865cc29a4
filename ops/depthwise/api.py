"""The public function and its argument checks."""

import functools
import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ops.backend.runtime.checks import FLOATS, dense, kernels_for, one_of
from ops.backend.runtime.plans import MOST_BATCHES, CallPlan, allocator, planned
from ops.backend.runtime.torch_private import in_forward_ad
from ops.depthwise.geometry import Padding, Pair, check_column
from ops.depthwise.gradients import Differentiable
from ops.depthwise.options import Options
from ops.depthwise.tiling import checked, requested, tuned_tile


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
    tile_rows: int | None = None,
    tile_cols: int | None = None,
    tile_channels: int | None = None,
    unroll: int | None = None,
) -> Tensor:
    """Convolves each channel of `x` with M filters of its own, then scales, shifts and cuts at zero.

    In the layout "NCHW" `weight` is `(C, M, KH, KW)`, and in "NHWC" it is `(KH, KW, C, M)`. Output channel
    `c * M + m` reads channel `c`, and has its own entry of `scale` and of `shift`. `padding` is "SAME" (TVM's
    rule), "TF_SAME" (TensorFlow's), "VALID", or one, two or four counts: top, left, bottom, right.

    The last four arguments replace the tuned tile of the kernels, and never change the result.
    """
    tensors: tuple[Tensor, ...] = (x, weight) if scale is None else (x, weight, scale)
    options = Options(
        tuple(stride) if type(stride) is list else stride,
        tuple(padding) if type(padding) is list else padding,
        tuple(dilation) if type(dilation) is list else dilation,
        layout, scale is not None, shift is not None, relu, (tile_rows, tile_cols, tile_channels, unroll),
    )  # fmt: skip
    return _convolve(tensors if shift is None else (*tensors, shift), options)


def _convolve(tensors: tuple[Tensor, ...], options: Options) -> Tensor:
    # The function has no forward derivative, and says so, where a plain call would drop a tangent.
    recorded = in_forward_ad()
    for tensor in tensors:
        if recorded or getattr(tensor, "requires_grad", False):
            if is_dynamo_compiling() and not recorded:
                break
            if recorded or torch.is_grad_enabled():
                return cast(Tensor, Differentiable.apply(_on_detached, _convolve, options, *tensors))
            return _on_detached(tensors, options)
    return _run(tensors, options)


def _on_detached(tensors: tuple[Tensor, ...], options: Options) -> Tensor:
    return _run(tuple([one.detach() if isinstance(one, Tensor) else one for one in tensors]), options)


def _plan(tensors: tuple[Tensor, ...], *given: Any) -> CallPlan[Tensor]:
    options, dtype, device = Options(*given), dense("x", tensors[0], FLOATS).dtype, tensors[0].device
    geometry = options.geometry(tensors[0], dense("weight", tensors[1], (dtype,), device))
    for name, tensor in zip(options.names()[2:], tensors[2:], strict=True):
        check_column(name, dense(name, tensor, (dtype,), device), geometry)
    stages = options.scaled, options.shifted, one_of("relu", options.relu, (False, True))
    kernels = kernels_for("ops.depthwise", device)
    asked = requested(geometry, *options.tile)

    @functools.lru_cache(MOST_BATCHES)
    def launcher(batch: int, misalignment: int) -> Any:
        tile = asked if any(asked) else tuned_tile(geometry, dtype, device, batch)
        return kernels.launcher(dtype, device, geometry, stages, tile, batch, misalignment)

    empty, (_, *image) = allocator(device), geometry.output_shape(1)
    strides = tuple(math.prod(max(side, 1) for side in image[axis:]) for axis in range(4))
    has_elements = all(image)

    def run(x: Tensor, weight: Tensor, first: Tensor | None = None, second: Tensor | None = None) -> Tensor:
        batch = x.shape[0]
        result = empty((batch, *image), strides, dtype)
        if batch and has_elements:
            source, filters = x.data_ptr(), weight.data_ptr()
            scale = 0 if first is None else first.data_ptr()
            shift = scale if second is None else second.data_ptr()
            launch = launcher(batch, (source | filters | scale | shift) % 16)
            launch(source, filters, scale, shift, result.data_ptr())
        return result

    return run


def _traced(tensors: tuple[Tensor, ...], *given: Any) -> Tensor:
    """Checks what the operator's schema needs. The rest is checked when the graph runs."""
    options = Options(*given)
    for name, tensor in zip(options.names(), tensors, strict=True):
        dense(name, tensor.detach() if isinstance(tensor, Tensor) else tensor, FLOATS)
    checked(*options.tile)
    return cast(Tensor, torch.ops.opsweep.depthwise_conv2d(list(tensors), *options.flat()))


_run = planned(_plan, batched=[0], traced=_traced)
