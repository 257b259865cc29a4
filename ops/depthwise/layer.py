"""`nn.Conv2d`, for a depthwise convolution on our kernels."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ops.backend.runtime.checks import FLOATS, has_kernels
from ops.backend.runtime.torch_private import TRACED, has_storage, in_forward_ad
from ops.depthwise import api
from ops.depthwise.activations import IN_TORCH
from ops.depthwise.options import Options

_PLAIN, _NO_TILE = (Tensor, nn.Parameter), (None,) * 4


class DepthwiseConv2d(nn.Conv2d):
    """It has `nn.Conv2d`'s arguments, parameters and state. `groups` is `in_channels`."""

    activation = ""  # that `convert_` has folded in

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int | None = None,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if groups not in (None, in_channels):
            raise ValueError(f"groups must be in_channels, {in_channels}, in a depthwise layer, not {groups}")
        placement = stride, padding, dilation, in_channels
        super().__init__(
            in_channels, out_channels, kernel_size, *placement, bias, padding_mode, device, dtype
        )

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not (_is_ours(input) and _is_ours(weight)) or in_forward_ad():
            result = super().forward(input)
            return IN_TORCH[self.activation](result) if self.activation else result
        if input.ndim == 3:
            return self.forward(input[None])[0]
        pads = pads_of(self)
        if self.padding_mode != "zeros":
            top, left, bottom, right = pads
            input, pads = functional.pad(input, (left, right, top, bottom), self.padding_mode), (0, 0, 0, 0)
        if self.out_channels != self.groups:
            weight = weight[:, 0].unflatten(0, (self.groups, -1))
        placement = tuple(self.stride), pads, tuple(self.dilation)
        options = Options(*placement, "NCHW", api.has_channels_last(input), self.activation, _NO_TILE)
        return api.convolve((input, weight, None, self.bias), options)

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + f", activation={self.activation}" * bool(self.activation)


def pads_of(layer: nn.Conv2d) -> tuple[int, int, int, int]:
    """Top, left, bottom and right."""
    if not isinstance(layer.padding, str):
        return layer.padding[0], layer.padding[-1], layer.padding[0], layer.padding[-1]
    if layer.padding == "valid":
        return 0, 0, 0, 0
    down, across = (layer.dilation[axis] * (layer.kernel_size[axis] - 1) for axis in (0, 1))
    return down // 2, across // 2, down - down // 2, across - across // 2


def _is_ours(tensor: Tensor) -> bool:
    """Other dtypes, devices and kinds of tensor, and those inside `torch.func`'s transforms, go to torch."""
    if not is_dynamo_compiling() and type(tensor) not in TRACED:  # noqa: SIM102
        if type(tensor) not in _PLAIN or not has_storage(tensor):
            return False
    return tensor.dtype in FLOATS and has_kernels(tensor)
