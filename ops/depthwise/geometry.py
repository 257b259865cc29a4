"""The sizes of a convolution, worked out from its arguments. Each error names the argument."""

import numbers
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from ops.backend.runtime.checks import integer

Pair: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int]

LAYOUTS = ("NCHW", "NHWC")
PADDINGS = ("SAME", "VALID", "TF_SAME")
# So that a kernel can add two sides in 32 bits.
MOST_SIDE = 2**30 - 1


class Geometry(NamedTuple):
    """All but the batch. Kernels take it as it is."""

    channels_last: int
    channels: int
    multiplier: int
    height: int
    width: int
    filter_height: int
    filter_width: int
    stride_down: int
    stride_across: int
    dilation_down: int
    dilation_across: int
    top: int
    left: int
    bottom: int  # no kernel reads these two
    right: int
    out_channels: int
    out_height: int
    out_width: int
    # Those of `transposed`, whose input has zeros between its pixels.
    upsampling_down: int = 1
    upsampling_across: int = 1
    phase_down: int = 0
    phase_across: int = 0
    flipped: int = 0  # whether the filter is read from its last tap to its first

    def reach(self) -> tuple[int, int]:
        """The rows and the columns that the dilated filter spans."""
        return (
            (self.filter_height - 1) * self.dilation_down + 1,
            (self.filter_width - 1) * self.dilation_across + 1,
        )

    def is_upsampled(self) -> bool:
        return self.upsampling_down * self.upsampling_across > 1

    def unmultiplied(self) -> "Geometry":
        """The same convolution, of an input that has each channel once for each of its filters."""
        return self._replace(channels=self.out_channels, multiplier=1)

    def transposed(self) -> "Geometry":
        """It takes the gradient of `unmultiplied`'s output to that of its input."""
        (down, across), strides = self.reach(), (self.stride_down, self.stride_across)
        top, phase_down = divmod(self.top + 1 - down, strides[0])
        left, phase_across = divmod(self.left + 1 - across, strides[1])
        return self.unmultiplied()._replace(
            height=self.out_height, width=self.out_width, out_height=self.height, out_width=self.width,
            stride_down=1, stride_across=1, upsampling_down=strides[0], upsampling_across=strides[1],
            top=-top, left=-left, phase_down=phase_down, phase_across=phase_across, flipped=1,
        )  # fmt: skip

    def output_shape(self, batch: int) -> tuple[int, int, int, int]:
        if self.channels_last:
            return batch, self.out_height, self.out_width, self.out_channels
        return batch, self.out_channels, self.out_height, self.out_width


def geometry_of(
    x: Sequence[int], weight: Sequence[int], stride: Pair, padding: Padding, dilation: Pair, layout: str
) -> Geometry:
    """`x` and `weight` are shapes."""
    last = is_channels_last(layout)
    axes = "(KH, KW, C, M)" if last else "(C, M, KH, KW)"
    if len(x) != 4:
        raise ValueError(f"x must have the four dimensions {layout.upper()}, not the shape {list(x)}")
    if len(weight) != 4:
        raise ValueError(f"weight must have the four dimensions {axes}, not the shape {list(weight)}")
    channels, sides = (x[3], x[1:3]) if last else (x[1], x[2:])
    (filters, multiplier), taps = (weight[2:], weight[:2]) if last else (weight[:2], weight[2:])
    if filters != channels:
        raise ValueError(
            f"x has {channels} channels, but weight has {filters}: in {layout.upper()} it is {axes}, "
            f"and its shape is {list(weight)}"
        )
    if 0 in taps:
        raise ValueError(f"weight must have a filter of at least 1x1, not {taps[0]}x{taps[1]}")

    strides, dilations = pair("stride", stride, 1), pair("dilation", dilation, 1)
    reaches = [(size - 1) * step + 1 for size, step in zip(taps, dilations, strict=True)]
    pads = _pads(padding, sides, reaches, strides)
    padded = [pads[axis] + sides[axis] + pads[axis + 2] for axis in (0, 1)]
    # An empty image gives an empty one under the SAME rules.
    if any(padded[axis] < reaches[axis] - int(not sides[axis]) for axis in (0, 1)):
        raise ValueError(
            "weight's filter reaches over {}x{}, but with padding={!r} x is only {}x{}".format(
                *reaches, padding, *padded
            )
        )
    if any(size > MOST_SIDE for size in (*padded, *strides, *dilations)):
        raise ValueError("x's padded height and width, stride and dilation must each be under 2^30")
    outputs = [(padded[axis] - reaches[axis]) // strides[axis] + 1 for axis in (0, 1)]
    sizes = [*sides, *taps, *strides, *dilations, *pads, channels * multiplier, *outputs]
    return Geometry(int(last), channels, multiplier, *sizes)


def check_column(name: str, tensor: Tensor, geometry: Geometry) -> None:
    """A scale or a shift."""
    if tensor.shape != (geometry.out_channels,):
        raise ValueError(
            f"{name} must have one entry for each of the {geometry.out_channels} output channels, "
            f"not the shape {list(tensor.shape)}"
        )


def is_channels_last(layout: str) -> bool:
    if not isinstance(layout, str) or layout.upper() not in LAYOUTS:
        raise ValueError(f"layout must be 'NCHW' or 'NHWC', not {layout!r}")
    return layout.upper() == "NHWC"


def pair(name: str, value: Pair, least: int) -> tuple[int, int]:
    down, *rest = [integer(name, one, least) for one in _several(name, value, (2,))]
    return down, rest[0] if rest else down


def _several(name: str, value: Padding, lengths: tuple[int, ...]) -> Sequence[int]:
    if isinstance(value, (int, numbers.Integral)):
        return [int(value)]
    error: type[Exception] = TypeError
    if isinstance(value, Sequence) and not isinstance(value, str):
        if len(value) in lengths:
            return value
        error = ValueError
    raise error(f"{name} must be an integer, or a list of {' or '.join(map(str, lengths))}, not {value!r}")


def pad_counts(padding: Padding) -> list[int]:
    given = [integer("padding", one, 0) for one in _several("padding", padding, (2, 4))]
    return given * (4 // len(given))


def _pads(padding: Padding, sides: Sequence[int], reaches: list[int], strides: Sequence[int]) -> list[int]:
    """Top, left, bottom and right."""
    if not isinstance(padding, str):
        return pad_counts(padding)
    if padding == "VALID":
        return [0] * 4
    if padding == "SAME":
        return [reach // 2 for reach in reaches] + [(reach - 1) // 2 for reach in reaches]
    if padding == "TF_SAME":
        totals = [
            max(reach - 1 - max(side - 1, 0) % stride, 0)
            for side, reach, stride in zip(sides, reaches, strides, strict=True)
        ]
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]
    # Names are in capitals alone, since torch's "same" places the window elsewhere.
    raise ValueError(f"padding must be {', '.join(map(repr, PADDINGS))} or integers, not {padding!r}")
