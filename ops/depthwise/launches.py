"""Checks a call's tensors, and runs the kernels of both passes on them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ops.backend.runtime.checks import FLOATS, dense, kernels_for
from ops.backend.runtime.plans import MOST_BATCHES, CallPlan, allocator, planned, row_major
from ops.depthwise import torch_form
from ops.depthwise.activations import IN_TORCH
from ops.depthwise.geometry import Geometry, check_column, is_channels_last
from ops.depthwise.options import Options, Stages, TapSums
from ops.depthwise.tiling import Tile, fuses_gradients, requested, tuned_tile, why_general, why_torch_backward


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
    may_be_wide: bool = False,
) -> list[Tensor]:
    """The `needed` gradients of `x`, `weight`, `scale` and the shift. `gradient` is before any activation.

    That of `x` is float32 if it `may_be_wide` and a kernel can write it so.
    """
    return _backward(_given(gradient, x, weight, scale), (tuple(needed), options, may_be_wide))


def cast_filters(weight: Tensor, options: Options) -> Tensor:
    """In autocast's dtype, and with the strides that spare both passes a copy."""
    order = (2, 3, 0, 1) if options.channels_last else (0, 1, 2, 3)
    return _dense(weight.permute(order), cast(torch.dtype, options.autocast)).permute(order)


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
    is_wide, dtype = options.autocast not in (None, tensors[0].dtype), options.autocast or tensors[0].dtype
    x, weight, *_ = tensors = tuple(one.to(dtype) for one in tensors) if options.autocast else tensors
    g = checked_geometry(x, weight, tensors[2] if scaled else None, tensors[-1] if shifted else None, options)
    is_fused = options.activation in ("", "relu") or not (x.dtype == torch.float64 or why_general(g))
    is_wide = is_wide and _can_cast(g, x.device)
    stages = Stages(scaled, shifted, options.activation if is_fused else "", "x" * is_wide)
    of_input = torch.float32 if is_wide else dtype
    convolve = _convolution(x, g, stages, options, _tile(x, g, options, "forward"))
    memory_format, permuted = options.memory_format(), options.channels_last

    def run(x: Tensor, weight: Tensor, *columns: Tensor) -> Tensor:
        filters = _dense(weight.permute(2, 3, 0, 1) if permuted else weight, dtype)
        result = convolve(
            _dense(x, of_input, memory_format), filters, *[_dense(one, dtype) for one in columns]
        )
        return result if is_fused else IN_TORCH[options.activation](result)

    return run


def _plan_backward(
    tensors: tuple[Tensor, ...], needed: tuple[bool, ...], options: Options, may_be_wide: bool
) -> CallPlan[list[Tensor]]:
    (_, x, weight), scaled = tensors[:3], len(tensors) > 3
    g, memory_format, permuted = options.geometry(x, weight), options.memory_format(), options.channels_last
    stages = Stages(scaled, wide="output" * (may_be_wide and _can_cast(g, x.device)))
    of_input = _convolution(x, g.transposed(), stages, options, _tile(x, g, options, "input"))
    is_fused = needed[0] and any(needed[1:]) and not scaled and fuses_gradients(g, x.dtype)
    is_fused = is_fused and getattr(kernels_for("ops.depthwise", x.device), "CAN_FUSE_GRADIENTS", False)
    of_parameters = _parameter_gradients(x, weight, g, scaled, is_fused, options) if any(needed[1:]) else None
    axis, reason = _channel_axis(options), why_torch_backward(g)

    def by_torch(gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None = None) -> list[Tensor]:
        found = torch_form.gradients(gradient, x, weight, scale, needed, options)
        forms = torch.empty_like(x, memory_format=memory_format), torch.empty_like(weight)
        columns = (x.new_empty(g.out_channels) for _ in range(2))
        each = zip((*forms, *columns), found, needed, strict=True)
        return [form.copy_(cast(Tensor, one)) for form, one, is_needed in each if is_needed]

    def run(gradient: Tensor, x: Tensor, weight: Tensor, *scale: Tensor) -> list[Tensor]:
        if reason or not (gradient.numel() and x.numel()):
            return by_torch(gradient, x, weight, *scale)
        gradient, results, fused = gradient.contiguous(memory_format=memory_format), [], []
        if needed[0]:
            filters = (weight.permute(2, 3, 0, 1) if permuted else weight).contiguous()
            found = (
                torch.empty_like(x, memory_format=memory_format)
                if is_fused
                else of_input(gradient, filters, *map(Tensor.contiguous, scale))
            )
            fused = [filters.data_ptr(), found.data_ptr()] if is_fused else []
            if g.multiplier > 1:
                found = found.unflatten(axis, (-1, g.multiplier)).sum(axis + 1)
                found = found.contiguous(memory_format=memory_format)
            results.append(found)
        if of_parameters:
            results += itertools.compress(of_parameters(fused, gradient, x, weight, *scale), needed[1:])
        return results

    return run


def _parameter_gradients(
    x: Tensor, weight: Tensor, g: Geometry, scaled: bool, is_fused: bool, options: Options
) -> Callable[..., tuple[Any, ...]]:
    """A function that gives the gradients of the weight, of any scale and of the shift.

    If it `is_fused`, its first argument has the addresses of the filters and of the input's gradient.
    """
    dtype, device, tile = x.dtype, x.device, _tile(x, g, options, "both" if is_fused else "weight")
    kernels, empty = kernels_for("ops.depthwise", device), allocator(device)
    axis, memory_format = _channel_axis(options), options.memory_format()
    is_narrow = not (scaled or options.autocast)
    wanted = TapSums(dtype if is_narrow else torch.promote_types(dtype, torch.float32), axis == 3, is_fused)
    size, usual = tuple(weight.shape), torch.empty_like(weight.contiguous() if options.autocast else weight)
    is_contiguous = usual.is_contiguous()
    strides = (usual if is_contiguous else usual.contiguous()).stride()
    taps, by_channel = ((0, 1), weight.shape[2:]) if wanted.taps_first else ((2, 3), (*size[:2], 1, 1))

    @functools.lru_cache(MOST_BATCHES)
    def launcher(batch: int, misalignment: int) -> Any:
        return kernels.weight_launcher(
            dtype, device, g.unmultiplied(), wanted, tile(batch), batch, misalignment
        )

    def run(
        fused: list[int], gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None = None
    ) -> tuple[Any, ...]:
        x = x if g.multiplier == 1 else x.repeat_interleave(g.multiplier, axis)
        x = x.contiguous(memory_format=memory_format)
        of_weight, of_shift = empty(size, strides, wanted.dtype), empty((g.out_channels,), (1,), wanted.dtype)
        source, incoming, of_scale = x.data_ptr(), gradient.data_ptr(), None
        launch = launcher(x.shape[0], (source | incoming | (fused[0] if fused else 0)) % 16)
        launch(source, incoming, of_weight, of_shift, *fused)
        if scale is not None:
            of_scale, of_shift = (of_weight * weight).sum(taps).flatten().to(dtype), of_shift.to(dtype)
            of_weight = of_weight * scale.reshape(by_channel)
        if scale is not None or not is_contiguous:
            of_weight = torch.empty_like(weight).copy_(of_weight)
        return of_weight, of_scale, of_shift

    return run


def _dense(
    tensor: Tensor, dtype: torch.dtype, order: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """With at most one copy."""
    return (
        tensor.contiguous(memory_format=order)
        if tensor.dtype is dtype
        else tensor.to(dtype, memory_format=order)
    )


def _can_cast(g: Geometry, device: torch.device) -> bool:
    """Whether the kernel can read, or write, a float32 tensor in place of one of autocast's dtype."""
    is_tiled = bool(g.channels_last) and not why_general(g)
    return is_tiled and getattr(kernels_for("ops.depthwise", device), "CAN_CAST", False)


def _channel_axis(options: Options) -> int:
    return 3 if is_channels_last(options.layout) else 1


def _tile(like: Tensor, g: Geometry, options: Options, role: str) -> Callable[[int], Tile]:
    """A kernel's tile, by the batch: the caller's, or else the tuned one."""
    asked = requested(g, *options.tile)
    if any(asked):
        return lambda batch: asked
    return functools.partial(tuned_tile, role, g, like.dtype, like.device)


def _convolution(
    like: Tensor, g: Geometry, stages: Stages, options: Options, tile: Callable[[int], Tile]
) -> Callable[..., Tensor]:
    """A function of an input, filters, and any scale and shift, all dense in the kernels' order."""
    dtype, device = like.dtype, like.device
    kernels, empty, (_, *image) = kernels_for("ops.depthwise", device), allocator(device), g.output_shape(1)
    strides = list(row_major((1, *image)))
    if options.channels_last:
        image, strides = [image[2], *image[:2]], [strides[0], 1, *strides[1:3]]
    steps, has_elements = tuple(strides), all(image)
    of_result = torch.float32 if stages.wide == "output" else dtype

    @functools.lru_cache(MOST_BATCHES)
    def launcher(batch: int, misalignment: int) -> Any:
        return kernels.launcher(dtype, device, g, stages, tile(batch), batch, misalignment)

    def run(x: Tensor, weight: Tensor, first: Tensor | None = None, second: Tensor | None = None) -> Tensor:
        batch = x.shape[0]
        result = empty((batch, *image), steps, of_result)
        if batch and has_elements:
            source, filters = x.data_ptr(), weight.data_ptr()
            scale = 0 if first is None else first.data_ptr()
            shift = scale if second is None else second.data_ptr()
            launch = launcher(batch, (source | filters | scale | shift) % 16)
            launch(source, filters, scale, shift, result.data_ptr())
        return result

    return run


_forward = planned(_plan_forward, batched=[0], strided=True)
_backward = planned(_plan_backward, batched=[0, 1], strided=True)
