"""Which convolutions have tiled kernels, and what a caller may ask of a tile."""

import math
from typing import NamedTuple

import torch

from ops import tuned
from ops.backend.runtime.checks import integer
from ops.depthwise.geometry import LAYOUTS, MOST_SIDE, Geometry

MOST_TAPS, MOST_STRIDE, MOST_DILATION, MOST_REACH = 64, 4, 64, 160
# A filter of more taps than this is banded: its kernel loops over the rows.
UNROLLED_TAPS = 49
# The most that a CUDA thread reads or writes at once.
WIDEST_BYTES = 16
# The benchmark's variants that tune each kernel.
VARIANTS = {
    "forward": ("conv", "scale_shift", "relu"),
    "input": ("input_gradient",),
    "weight": ("weight_gradient",),
    "both": ("both_gradients",),
}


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

    def upsampled(self, g: Geometry) -> "Tile":
        """Grown, so that every tile begins at the same phase of an upsampled input."""
        unroll, cols = (
            self.unroll + -self.unroll % g.upsampling_down,
            self.cols + -self.cols % g.upsampling_across,
        )
        return Tile(self.rows + -self.rows % unroll, cols, self.channels, unroll)


_NAMES = ("tile_rows", "tile_cols", "tile_channels", "unroll")
_MOST = Tile(rows=256, cols=16, channels=16, unroll=16)


def why_general(g: Geometry) -> str | None:
    """Why no tiled kernel serves this convolution, if none does."""
    if max(g.filter_height, g.filter_width) > MOST_TAPS:
        return f"tiles are for filters of up to {MOST_TAPS}x{MOST_TAPS}"
    if max(g.stride_down, g.stride_across) > MOST_STRIDE:
        return f"tiles are for strides of up to {MOST_STRIDE}"
    if max(g.dilation_down, g.dilation_across) > MOST_DILATION or math.prod(g.reach()) > MOST_REACH**2:
        return f"tiles are for dilations of up to {MOST_DILATION}, that span up to {MOST_REACH}x{MOST_REACH}"
    if max(g.width, g.out_width) * g.out_channels > MOST_SIDE // 8:
        return "tiles are for rows of under 2^27 elements, over all channels"
    return None


def why_torch_backward(g: Geometry) -> str | None:
    """Why no kernel of ours gives the gradients, if none does."""
    if is_banded(g) and g.stride_down > 1:
        return f"the gradients of a filter of over {UNROLLED_TAPS} taps need a stride of 1"
    return why_general(g)


def is_banded(g: Geometry) -> bool:
    return g.filter_height * g.filter_width > UNROLLED_TAPS


def is_common(g: Geometry) -> bool:
    """Whether it is like the layers of mobile networks, to which the rules below were fitted."""
    plain = (g.dilation_down, g.dilation_across) == (1, 1) and not g.is_upsampled()
    square = (g.filter_height, g.stride_down) == (g.filter_width, g.stride_across)
    return plain and square and g.filter_width in (3, 5, 7) and g.stride_across <= 2


def fuses_gradients(g: Geometry, dtype: torch.dtype) -> bool:
    """Whether one CUDA kernel gives both. That pays where memory is the limit and registers suffice."""
    is_centred = (g.top, g.left, g.bottom, g.right) == (1, 1, 1, 1)
    is_plain = is_common(g) and (g.filter_width, g.stride_across, g.multiplier) == (3, 1, 1)
    has_wide_accesses = g.channels_last or not g.width % 4  # with narrow ones, two kernels are faster
    return is_plain and is_centred and bool(has_wide_accesses) and dtype.itemsize <= 4


def has_long_rows(g: Geometry) -> bool:
    """Whether the CPU's vectors in NCHW are of columns, and not of channels."""
    is_long = g.out_channels < 8 or (g.stride_across == 1 and g.out_width >= 48)
    return is_long and is_common(g) and not g.channels_last


def is_read_in_place(g: Geometry) -> bool:
    """Whether the CPU's tiles read NHWC itself. A large filter pays for a copy that needs no tests."""
    return bool(g.channels_last) and not (is_banded(g) and g.multiplier == 1 and g.channels >= 16)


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


def tuned_tile(role: str, g: Geometry, dtype: torch.dtype, device: torch.device, batch: int) -> Tile:
    """What was tuned for this hardware and much this convolution. A 0 leaves the choice to the rules."""
    exact = {"layout": LAYOUTS[g.channels_last], "width": g.width, "multiplier": g.multiplier}
    exact |= {
        "filter": (g.filter_height, g.filter_width),
        "stride": (g.stride_down, g.stride_across),
        "dilation": (g.dilation_down, g.dilation_across),
    }
    near = {"batch": batch, "channels": g.channels, "height": g.height}
    found = tuned.for_library("depthwise", VARIANTS[role], device, dtype, exact, near, within=4)
    return checked(*(found.get(name) or None for name in _NAMES))


def cuda_tile(g: Geometry, dtype: torch.dtype) -> Tile:
    """Fitted on an H100 for the common layers. For others it is a tile that the registers hold."""
    if is_common(g):
        rows, cols, channels = (_cuda_nhwc if g.channels_last else _cuda_nchw)(g, dtype.itemsize)
    else:
        rows = 2 if is_banded(g) or g.stride_down > 1 or dtype.itemsize == 8 else 4
        cols = _cuda_cols(g, dtype) if is_banded(g) or not g.channels_last else 4 // min(g.stride_across, 2)
        channels = 2 if dtype.itemsize == 2 else 1
        rows = 1 if _is_wide(g) else rows
        if g.is_upsampled() and g.out_width % 2 and not (g.channels_last or is_banded(g)):
            rows, cols = 4, 2  # each element is a write of its own, so neighbouring threads' must adjoin
    return Tile(rows, cols, channels, unroll=rows)


def cuda_weight_tile(g: Geometry, dtype: torch.dtype) -> Tile:
    """The registers hold a sum for each tap and channel, and the gradient's rows that a filter spans."""
    sums = g.filter_width * (1 if is_banded(g) else g.filter_height) * max(dtype.itemsize // 4, 1)
    rows = 4 if sums <= 25 and g.stride_down == 1 and not is_banded(g) else 2
    rows = 1 if _is_wide(g) else rows
    if g.channels_last and sums <= 25:
        return Tile(rows, 4 // min(g.stride_across, 2), 2, rows)
    return Tile(rows, _cuda_cols(g, dtype), 1, rows)


def cuda_fused_tile(g: Geometry, dtype: torch.dtype) -> Tile:
    """Fitted on an H100."""
    if g.channels_last:
        return Tile(2, 4, 2, 2)
    return Tile(4, 4, 1, 4) if g.out_width % 8 else Tile(2, 8, 1, 2)


def _is_wide(g: Geometry) -> bool:
    """Whether one row of a tile fills a thread's registers."""
    return bool(g.channels_last) and g.filter_width > 16


def _cuda_cols(g: Geometry, dtype: torch.dtype) -> int:
    if g.stride_across > 1 or dtype.itemsize == 8:
        return 4
    return _fitting(g.out_width, 8, 7)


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
    lanes, small = 8 if dtype == torch.float64 else 16, g.filter_height * g.filter_width <= 9
    if has_long_rows(g):
        return Tile(96, lanes, 1, 2 if small else 7)
    if not avx512 and is_read_in_place(g):
        rows, cols = (2, 2) if small else (1, 4)
    elif not avx512:
        rows, cols = 1, _fitting(g.out_width, 8, 7)
    elif g.is_upsampled():
        rows, cols = (2, 8) if g.out_width % 4 else (4, 4)
    elif small:
        rows, cols = _small_tile(g)
    else:
        rows, cols = 2, _fitting(g.out_width, 8 if is_banded(g) else 4, 7)
    return Tile(rows if is_read_in_place(g) else _MOST.rows, cols, lanes, rows)


def cpu_weight_tile(g: Geometry, dtype: torch.dtype, avx512: bool) -> Tile:
    """The registers hold the tile of the gradient, and the sums of as many rows of the filter."""
    small = g.filter_height * g.filter_width <= 9
    if avx512:
        rows, cols = _small_tile(g) if small else (1 if is_banded(g) else 2, _fitting(g.out_width, 8, 7))
    else:
        rows, cols = 1, 4
    return Tile(_MOST.rows, cols, (64 if avx512 else 32) // max(dtype.itemsize, 4), rows)


def _small_tile(g: Geometry) -> tuple[int, int]:
    cols = _fitting(g.out_width, 4, 7)
    return 4 if cols == 4 and g.stride_down == 1 else 2, cols


def _fitting(side: int, *sizes: int) -> int:
    """The first of the sizes that reach least past the side."""
    return min(sizes, key=lambda size: -side % size)
