"""Depthwise 2-D convolution, fused with a scale, a shift and a ReLU. See docs/depthwise.md."""

from ops.depthwise import registered  # noqa: F401
from ops.depthwise.api import depthwise_conv2d

__all__ = ["depthwise_conv2d"]
