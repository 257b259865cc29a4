"""The arguments of a call that are not tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops.backend.runtime.graphs import constants
from ops.depthwise.geometry import Geometry, Padding, Pair, geometry_of, is_channels_last, pad_counts, pair


class Stages(NamedTuple):
    """What the kernel does besides the convolution."""

    scaled: bool = False
    shifted: bool = False
    activation: str = ""
    wide: str = ""  # "x" or "output": under autocast, the one that is float32, which saves a cast's pass

    def flags(self) -> tuple[bool, bool, bool]:
        """The last three fields of `Problem`."""
        return self.scaled, self.shifted, self.activation == "relu"


class TapSums(NamedTuple):
    """How the weight's kernel leaves its sums."""

    dtype: torch.dtype
    taps_first: bool  # as `[taps, channels]`, and not the other way round
    with_input: bool = False  # the same kernel gives the input's gradient


class Options(NamedTuple):
    """As they were given."""

    stride: Pair
    padding: Padding
    dilation: Pair
    layout: str
    channels_last: bool  # the axes are NCHW's, in torch's memory format of that name
    activation: str
    tile: tuple[int | None, ...]
    autocast: torch.dtype | None = None  # what the float32 tensors are yet to be cast to

    def geometry(self, x: Tensor, weight: Tensor) -> Geometry:
        """That of the tensors' memory."""
        found = geometry_of(x.shape, weight.shape, self.stride, self.padding, self.dilation, self.layout)
        return found._replace(channels_last=1) if self.channels_last else found

    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def flat(self) -> tuple[Any, ...]:
        """In the types that one of torch's operators can take."""
        rule = self.padding if isinstance(self.padding, str) else None
        return (
            pair("stride", self.stride, 1),
            rule,
            pad_counts(self.padding) if rule is None else None,
            pair("dilation", self.dilation, 1),
            "NHWC" if is_channels_last(self.layout) else "NCHW",
            self.channels_last,
            self.activation,
            [one or 0 for one in self.tile],
        )

    @staticmethod
    def from_flat(*flat: Any) -> "Options":
        stride, rule, pads, dilation, *others, tile = flat
        padding = constants(pads) if rule is None else rule
        asked = tuple(one or None for one in constants(tile))
        return Options._make([constants(stride), padding, constants(dilation), *others, asked, None])
