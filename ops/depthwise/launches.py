"""Checks a call's tensors, and runs the kernels of both passes on them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.checks import FLOATS, dense, kernels_for
from ops.backend.runtime.plans import MOST_BATCHES, CallPlan, allocator, planned
from ops.depthwise import torch_form
from ops.depthwise.activations import IN_TORCH
from ops.depthwise.geometry import Geometry, check_column
from ops.depthwise.options import Options, Stages
from ops.depthwise.tiling import Tile, requested, tuned_tile, why_general, why_torch_backward


def forward(
    x: Tensor, weight: Tensor, scale: Tensor | None, shift: Tensor | None, options: Options
) -> Tensor:
    return _forward(_given(x, weight, scale, shift), (scale is not None, shift is not None, options))


def backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    needed: Sequence[bool],
    options: Options,
) -> list[Tensor]:
    """The `needed` gradients of `x`, `weight`, `scale` and the shift. `gradient` is before any activation."""
    return _backward(_given(gradient, x, weight, scale), (tuple(needed), options))


def checked_geometry(
    x: Tensor, weight: Tensor, scale: Tensor | None, shift: Tensor | None, options: Options
) -> Geometry:
    dtype = dense("x", x, FLOATS, traceable=True).dtype
    geometry = options.geometry(x, dense("weight", weight, (dtype,), x.device, traceable=True))
    for name, tensor in (("scale", scale), ("shift", shift)):
        if tensor is not None:
            check_column(name, dense(name, tensor, (dtype,), x.device, traceable=True), geometry)
    return geometry


def _given(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple([one.detach() if one.requires_grad else one for one in tensors if one is not None])


def _plan_forward(
    tensors: tuple[Tensor, ...], scaled: bool, shifted: bool, options: Options
) -> CallPlan[Tensor]:
    x, weight = tensors[:2]
    g = checked_geometry(x, weight, tensors[2] if scaled else None, tensors[-1] if shifted else None, options)
    is_fused = options.activation in ("", "relu") or not (x.dtype == torch.float64 or why_general(g))
    stages = Stages(scaled, shifted, options.activation if is_fused else "")
    convolve = _convolution(x, g, stages, options, _tile(x, g, options, "forward"))
    memory_format, permuted = options.memory_format(), options.channels_last

    def run(x: Tensor, weight: Tensor, *columns: Tensor) -> Tensor:
        filters = weight.permute(2, 3, 0, 1) if permuted else weight
        result = convolve(x.contiguous(memory_format=memory_format), filters.contiguous(), *columns)
        return result if is_fused else IN_TORCH[options.activation](result)

    return run


def _plan_backward(
    tensors: tuple[Tensor, ...], needed: tuple[bool, ...], options: Options
) -> CallPlan[list[Tensor]]:
    x, scaled = tensors[1], len(tensors) > 3
    g, dtype, device = options.geometry(x, tensors[2]), x.dtype, x.device
    of_input = _convolution(x, g.transposed(), Stages(scaled), options, _tile(x, g, options, "input"))
    kernels, weight_tile = kernels_for("ops.depthwise", device), _tile(x, g, options, "weight")
    memory_format, reason = options.memory_format(), why_torch_backward(g)
    axis, taps_first = (3, True) if g.channels_last and not options.channels_last else (1, False)

    @functools.lru_cache(MOST_BATCHES)
    def of_weight(batch: int, misalignment: int) -> Any:
        return kernels.weight_launcher(
            dtype, device, g.unmultiplied(), weight_tile(batch), batch, misalignment
        )

    def input_gradient(gradient: Tensor, weight: Tensor, *scale: Tensor) -> Tensor:
        filters = weight.permute(2, 3, 0, 1) if options.channels_last else weight
        found = of_input(gradient, filters.contiguous().flip((0, 1) if g.channels_last else (2, 3)), *scale)
        return found if g.multiplier == 1 else found.unflatten(axis, (-1, g.multiplier)).sum(axis + 1)

    def other_gradients(gradient: Tensor, x: Tensor, weight: Tensor, *scale: Tensor) -> list[Tensor | None]:
        x = x if g.multiplier == 1 else x.repeat_interleave(g.multiplier, axis)
        x = x.contiguous(memory_format=memory_format)
        sums = of_weight(len(x), (x.data_ptr() | gradient.data_ptr()) % 16)(x.data_ptr(), gradient.data_ptr())
        taps, of_scale = sums[:-1], None
        if needed[2]:
            of_scale = (
                taps * (weight if taps_first else weight.permute(2, 3, 0, 1)).reshape(taps.shape)
            ).sum(0)
        taps = taps * scale[0] if scale else taps
        return [(taps if taps_first else taps.t()).view(weight.shape), of_scale, sums[-1]]

    def run(gradient: Tensor, x: Tensor, weight: Tensor, *scale: Tensor) -> list[Tensor]:
        found: Sequence[Tensor | None]
        if reason or not (gradient.numel() and x.numel()):
            found = torch_form.gradients(gradient, x, weight, scale[0] if scale else None, needed, options)
        else:
            gradient = gradient.contiguous(memory_format=memory_format)
            found = [input_gradient(gradient, weight, *scale) if needed[0] else None]
            found += other_gradients(gradient, x, weight, *scale) if any(needed[1:]) else [None] * 3
        of_x, filters, *columns = (
            one if is_needed else None for one, is_needed in zip(found, needed, strict=True)
        )
        results = [] if of_x is None else [of_x.contiguous(memory_format=memory_format)]
        results += [] if filters is None else [torch.empty_like(weight).copy_(filters)]
        return results + [one.to(dtype, copy=True) for one in columns if one is not None]

    return run


def _tile(like: Tensor, g: Geometry, options: Options, role: str) -> Callable[[int], Tile]:
    """A kernel's tile, by the batch: the caller's, or else the tuned one."""
    asked = requested(g, *options.tile)
    if any(asked):
        return lambda batch: asked
    return functools.partial(tuned_tile, role, g, like.dtype, like.device)


def _convolution(
    like: Tensor, g: Geometry, stages: Stages, options: Options, tile: Callable[[int], Tile]
) -> Callable[..., Tensor]:
    """A function of an input and filters that are dense in the kernels' order, and of any scale and shift."""
    dtype, device = like.dtype, like.device
    kernels, empty, (_, *image) = kernels_for("ops.depthwise", device), allocator(device), g.output_shape(1)
    strides = [math.prod(max(side, 1) for side in image[axis:]) for axis in range(4)]
    if options.channels_last:
        image, strides = [image[2], *image[:2]], [strides[0], 1, *strides[1:3]]
    steps, has_elements = tuple(strides), all(image)

    @functools.lru_cache(MOST_BATCHES)
    def launcher(batch: int, misalignment: int) -> Any:
        return kernels.launcher(dtype, device, g, stages, tile(batch), batch, misalignment)

    def run(x: Tensor, weight: Tensor, first: Tensor | None = None, second: Tensor | None = None) -> Tensor:
        batch = x.shape[0]
        result = empty((batch, *image), steps, dtype)
        if batch and has_elements:
            source, filters = x.data_ptr(), weight.data_ptr()
            scale = 0 if first is None else (first := first.contiguous()).data_ptr()
            shift = scale if second is None else (second := second.contiguous()).data_ptr()
            launch = launcher(batch, (source | filters | scale | shift) % 16)
            launch(source, filters, scale, shift, result.data_ptr())
        return result

    return run


_forward = planned(_plan_forward, batched=[0], strided=True)
_backward = planned(_plan_backward, batched=[0, 1], strided=True)
