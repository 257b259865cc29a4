"""Depthwise 2-D convolution, as a fused function and as a layer. See docs/depthwise.md."""

from ops.depthwise import registered  # noqa: F401
from ops.depthwise.api import depthwise_conv2d
from ops.depthwise.convert import convert_, summary
from ops.depthwise.layer import DepthwiseConv2d

__all__ = ["DepthwiseConv2d", "convert_", "depthwise_conv2d", "summary"]
