"""The arguments of a call that are not tensors."""

from typing import Any, NamedTuple

from torch import Tensor

from ops.backend.runtime.checks import one_of
from ops.backend.runtime.graphs import constants
from ops.depthwise.geometry import Geometry, Padding, Pair, geometry_of, is_channels_last, pad_counts, pair


class Options(NamedTuple):
    """As they were given."""

    stride: Pair
    padding: Padding
    dilation: Pair
    layout: str
    scaled: bool
    shifted: bool
    relu: bool
    tile: tuple[int | None, ...]

    def geometry(self, x: Tensor, weight: Tensor) -> Geometry:
        return geometry_of(x.shape, weight.shape, self.stride, self.padding, self.dilation, self.layout)

    def names(self) -> list[str]:
        """Those of the call's tensors."""
        return ["x", "weight"] + ["scale"] * self.scaled + ["shift"] * self.shifted

    def flat(self) -> tuple[Any, ...]:
        """In the types that one of torch's operators can take."""
        rule = self.padding if isinstance(self.padding, str) else None
        return (
            pair("stride", self.stride, 1),
            rule,
            pad_counts(self.padding) if rule is None else None,
            pair("dilation", self.dilation, 1),
            "NHWC" if is_channels_last(self.layout) else "NCHW",
            [self.scaled, self.shifted, one_of("relu", self.relu, (False, True))],
            [one or 0 for one in self.tile],
        )

    @staticmethod
    def from_flat(*flat: Any) -> "Options":
        stride, rule, pads, dilation, layout, (scaled, shifted, relu), tile = flat
        padding = constants(pads) if rule is None else rule
        asked = tuple(one or None for one in constants(tile))
        return Options(constants(stride), padding, constants(dilation), layout, scaled, shifted, relu, asked)
