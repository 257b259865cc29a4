"""Registers both passes as torch operators, for `torch.compile`, `torch.export` and other traces."""

from typing import Any

import torch
from torch import Tensor

from ops.depthwise import api, gradients, launches
from ops.depthwise.options import Options

_OPTIONS = (
    "int[] stride, str? rule, int[]? pads, int[] dilation, str layout, bool channels_last, str activation, "
    "int[] tile"
)


@torch.library.custom_op(
    "opsweep::depthwise_conv2d",
    mutates_args=(),
    schema=f"(Tensor x, Tensor weight, Tensor? scale, Tensor? shift, {_OPTIONS}) -> Tensor",
)
def forward(x: Tensor, weight: Tensor, scale: Tensor | None, shift: Tensor | None, *flat: Any) -> Tensor:
    return launches.forward(x, weight, scale, shift, Options.from_flat(*flat))


@forward.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor | None, shift: Tensor | None, *flat: Any) -> Tensor:
    options = Options.from_flat(*flat)
    with torch.no_grad():
        g = launches.checked_geometry(x, weight, scale, shift, options)
    shape = g._replace(channels_last=options.layout == "NHWC").output_shape(x.shape[0])
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=options.memory_format())


@torch.library.custom_op(
    "opsweep::depthwise_conv2d_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor x, Tensor weight, Tensor? scale, bool[] needed, {_OPTIONS}) -> Tensor[]",
)
def backward(
    gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None, needed: list[bool], *flat: Any
) -> list[Tensor]:
    return launches.backward(gradient, x, weight, scale, needed, Options.from_flat(*flat))


@backward.register_fake
def _(
    gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None, needed: list[bool], *flat: Any
) -> list[Tensor]:
    options = Options.from_flat(*flat)
    columns = [x.new_empty(gradient.shape[3 if options.layout == "NHWC" else 1]) for _ in range(2)]
    found = torch.empty_like(x, memory_format=options.memory_format()), torch.empty_like(weight), *columns
    return [one for one, is_needed in zip(found, needed, strict=True) if is_needed]


def _under_autocast(*arguments: Any) -> Any:
    """For an exported program, which calls the operator itself."""
    device = arguments[0].device.type
    tensors = api.autocast(arguments[:4], device)
    with torch.autocast(device, enabled=False):
        return forward(*tensors, *arguments[4:])


forward.register_autograd(gradients.Convolution.backward, setup_context=gradients.save)
for _key in ("AutocastCPU", "AutocastCUDA"):
    torch.library.impl("opsweep::depthwise_conv2d", _key, _under_autocast)
