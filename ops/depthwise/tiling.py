"""Which convolutions have tiled kernels, and what a caller may ask of a tile."""

import math
from typing import NamedTuple

import torch

from ops import tuned
from ops.backend.runtime.checks import integer
from ops.depthwise.geometry import LAYOUTS, MOST_SIDE, Geometry

FILTERS, STRIDES = (3, 5, 7), (1, 2)
# The most that a CUDA thread reads or writes at once.
WIDEST_BYTES = 16


class Tile(NamedTuple):
    """The outputs that are computed together. In a request, 0 leaves the choice to the kernels."""

    rows: int
    cols: int
    channels: int  # in NHWC
    unroll: int  # of its rows, those that straight-line code computes at a time

    def replacing(self, tuned: "Tile") -> "Tile":
        unroll = self.unroll or min(tuned.unroll, self.rows or tuned.unroll)
        rows = -(-(self.rows or tuned.rows) // unroll) * unroll
        return Tile(rows, self.cols or tuned.cols, self.channels or tuned.channels, unroll)


_NAMES = ("tile_rows", "tile_cols", "tile_channels", "unroll")
_MOST = Tile(rows=256, cols=16, channels=16, unroll=16)


def why_general(g: Geometry) -> str | None:
    """Why no tiled kernel serves this convolution, if none does."""
    if g.filter_height != g.filter_width or g.filter_width not in FILTERS:
        return "tiles are for 3x3, 5x5 and 7x7 filters"
    if g.stride_down != g.stride_across or g.stride_across not in STRIDES:
        return "tiles are for strides of 1 or 2, alike in both directions"
    if (g.dilation_down, g.dilation_across) != (1, 1):
        return "tiles are for filters without dilation"
    if max(g.width, g.out_width) * g.out_channels > MOST_SIDE // 8:
        return "tiles are for rows of under 2^27 elements, over all channels"
    return None


def checked(*given: int | None) -> Tile:
    """The public function's last four arguments."""
    for name, value, most in zip(_NAMES, given, _MOST, strict=True):
        if value is not None and integer(name, value, 1) > most:
            raise ValueError(f"{name} may be at most {most}, not {value}")
    return Tile(*[int(value or 0) for value in given])


def requested(geometry: Geometry, *given: int | None) -> Tile:
    """`checked`, for a convolution that must have a tiled kernel if any is given."""
    tile = checked(*given)
    for name, value in zip(_NAMES, tile, strict=True):
        if value and (reason := why_general(geometry)):
            raise ValueError(f"{name} does not apply here: {reason}")
    return tile


def tuned_tile(g: Geometry, dtype: torch.dtype, device: torch.device, batch: int) -> Tile:
    """What was tuned for this hardware and much this convolution. A 0 leaves the choice to the rules."""
    exact = {"layout": LAYOUTS[g.channels_last], "width": g.width, "multiplier": g.multiplier}
    exact |= {"filter": g.filter_width, "stride": g.stride_across}
    near = {"batch": batch, "channels": g.channels, "height": g.height}
    found = tuned.for_library(
        "depthwise", ("conv", "scale_shift", "relu"), device, dtype, exact, near, within=4
    )
    return checked(*(found.get(name) or None for name in _NAMES))


def cuda_tile(g: Geometry, dtype: torch.dtype) -> Tile:
    """Fitted on an H100, to the shapes in conf/shape/depthwise/."""
    rows, cols, channels = (_cuda_nhwc if g.channels_last else _cuda_nchw)(g, dtype.itemsize)
    return Tile(rows, cols, channels, unroll=rows)


def _cuda_nchw(g: Geometry, itemsize: int) -> tuple[int, int, int]:
    """A tile's row is one aligned access. Where that is short, more rows pay for reading the filter."""
    size, stride = g.filter_width, g.stride_across
    cols = math.gcd(g.out_width, WIDEST_BYTES // itemsize // stride)
    if itemsize == 8 or ((size, stride) == (3, 2) and cols > 1):
        return 2, cols, 1
    if (size, stride, cols) == (3, 1, 4) and g.out_height % 6 == 0:
        return 6, cols, 1
    return 4 if cols * stride >= (8 if size == 7 else 4) else 7, cols, 1


def _cuda_nhwc(g: Geometry, itemsize: int) -> tuple[int, int, int]:
    """The filter stays in registers, so a larger one leaves room for fewer channels."""
    size, stride = g.filter_width, g.stride_across
    if itemsize == 8:
        return 2, 4, 1
    if size == 3:
        if stride == 2:
            return 2, 2, 4
        return (4, 8 if itemsize == 2 else 2, 2) if g.out_width > 32 else (7, 2, 2)
    if stride == 2:
        return (4, 4, 2) if (size, itemsize) == (5, 2) else (2, 4, 2)
    return (4, 4, 2) if itemsize == 2 else (4, 7, 1)


def cpu_tile(g: Geometry, dtype: torch.dtype, avx512: bool) -> Tile:
    """Fitted on Zen 4, with AVX-512 and with AVX2. A vector of sums is one cache line."""
    lanes, small = 8 if dtype == torch.float64 else 16, g.filter_width == 3
    if not g.channels_last:
        return Tile(96, lanes, 1, 2 if small else 7)
    if avx512:
        rows, cols = (4, 4 // g.stride_across) if small else (2, 4 if g.out_width % 7 else 7)
    else:
        rows, cols = (2, 2) if small else (1, 4)
    return Tile(rows, cols, lanes, rows)
