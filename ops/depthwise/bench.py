"""Benchmark inputs, their counts, and each impl's setup."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case, skip_without_compiler
from ops.depthwise import api, reference, tiling, torch_form
from ops.depthwise.geometry import Geometry, geometry_of, is_channels_last, pair

_OPTIONS = ("stride", "padding", "dilation", "layout")
_STAGED = {"scale_shift": 2, "relu": 3}  # the operations that follow each sum


def shapes_of(case: Case) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the input and the weight."""
    batch, channels, height, width = (case.shape[name] for name in ("batch", "channels", "height", "width"))
    taps, filters = pair("shape.filter", case.shape["filter"], 1), (channels, case.shape["multiplier"])
    if is_channels_last(case.shape["layout"]):
        return (batch, height, width, channels), (*taps, *filters)
    return (batch, channels, height, width), (*filters, *taps)


def geometry_for(case: Case) -> Geometry:
    return geometry_of(*shapes_of(case), *(case.shape[name] for name in _OPTIONS))


def inputs(case: Case) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The input, the weight and the function's keywords. All are signed, so the ReLU has work."""
    random, geometry = torch.Generator(case.device).manual_seed(case.seed), geometry_for(case)
    normal = functools.partial(torch.randn, generator=random, dtype=case.dtype, device=case.device)
    x, weight = map(normal, shapes_of(case))
    options = {name: case.shape[name] for name in _OPTIONS}
    if case.variant in _STAGED:
        options |= {name: normal(geometry.out_channels) for name in ("scale", "shift")}
    weight /= math.sqrt(geometry.filter_height * geometry.filter_width)
    x.requires_grad_(case.variant in ("fwbw", "input_gradient", "both_gradients"))
    weight.requires_grad_(case.variant in ("fwbw", "weight_gradient", "both_gradients"))
    return x, weight, options | {"relu": case.variant == "relu"}


def expected(x: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    return reference.depthwise_conv2d(x, weight, **options)


def ours(case: Case, x: Tensor, weight: Tensor, options: dict[str, Any], **tile: Any) -> Callable[[], Tensor]:
    return functools.partial(api.depthwise_conv2d, x, weight, **options, **tile)


def tunable(
    case: Case, x: Tensor, weight: Tensor, options: dict[str, Any],
    tile_rows: int = 0, tile_cols: int = 0, tile_channels: int = 0, unroll: int = 0,
) -> Callable[[], Tensor]:  # fmt: skip
    """A 0 is the rule's choice, so that a search does not depend on the last one's winners."""
    from ops.backend.cpu import has_avx512

    g = geometry_for(case)
    g = g.transposed() if case.variant == "input_gradient" else g
    on_cpu, on_cuda = tiling.cpu_tile, tiling.cuda_tile
    if case.variant == "weight_gradient":
        on_cpu, on_cuda = tiling.cpu_weight_tile, tiling.cuda_weight_tile
    if case.variant == "both_gradients":
        on_cuda = tiling.cuda_fused_tile
    rule = on_cpu(g, case.dtype, has_avx512()) if x.is_cpu else on_cuda(g, case.dtype)
    tile = tiling.Tile(tile_rows, tile_cols, tile_channels, unroll).replacing(rule)
    return ours(
        case, x, weight, options,
        tile_rows=tile.rows, tile_cols=tile.cols, tile_channels=tile.channels, unroll=tile.unroll,
    )  # fmt: skip


def skip_tiled(case: Case) -> str | None:
    return skip_without_compiler(case) or tiling.why_general(geometry_for(case))


def rival(case: Case, x: Tensor, weight: Tensor, options: dict[str, Any]) -> Callable[[], Tensor]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # which would not pass as float
    stages = options.get("scale"), options.get("shift"), options["relu"]
    return torch_form.prepared(x, weight, *stages, geometry_for(case))


def copy(x: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    return x.clone()


def bytes_moved(case: Case) -> int:
    geometry = geometry_for(case)
    elements = sum(map(math.prod, (*shapes_of(case), geometry.output_shape(case.shape["batch"]))))
    # The backward pass reads the input and the weight again, and writes their like.
    if case.variant in ("fwbw", "both_gradients"):
        elements = (1 + (case.variant == "fwbw")) * elements + sum(map(math.prod, shapes_of(case)))
    return (elements + 2 * geometry.out_channels * (case.variant in _STAGED)) * case.dtype.itemsize


def bytes_copied(case: Case) -> int:
    return 2 * math.prod(shapes_of(case)[0]) * case.dtype.itemsize


def flops(case: Case) -> int:
    geometry = geometry_for(case)
    passes = {"fwbw": 3, "both_gradients": 2}.get(case.variant, 1)
    each = 2 * passes * geometry.filter_height * geometry.filter_width + _STAGED.get(case.variant, 0)
    return each * math.prod(geometry.output_shape(case.shape["batch"]))


def metrics(case: Case) -> dict[str, Any]:
    return {"output_shape": list(geometry_for(case).output_shape(case.shape["batch"]))}


def our_metrics(case: Case) -> dict[str, Any]:
    g, notes = geometry_for(case), []
    if reason := tiling.why_general(g):
        notes.append(f"it falls back to the general kernel: {reason}")
    if case.variant not in tiling.VARIANTS["forward"] and (reason := tiling.why_torch_backward(g)):
        notes.append(f"its backward pass falls back to torch's: {reason}")
    return metrics(case) | {"notes": notes}
