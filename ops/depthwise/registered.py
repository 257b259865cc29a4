"""The convolution as one of torch's operators, which `torch.compile` records with its gradients."""

from typing import Any, cast

import torch
from torch import Tensor

from ops.depthwise import api
from ops.depthwise.gradients import gradients
from ops.depthwise.options import Options


@torch.library.custom_op("opsweep::depthwise_conv2d", mutates_args=())
def depthwise_conv2d(
    tensors: list[Tensor],
    stride: list[int],
    rule: str | None,
    pads: list[int] | None,
    dilation: list[int],
    layout: str,
    stages: list[bool],
    tile: list[int],
) -> Tensor:
    return api._on_detached(
        tuple(tensors), Options.from_flat(stride, rule, pads, dilation, layout, stages, tile)
    )


@depthwise_conv2d.register_fake
def _(tensors: list[Tensor], *given: Any) -> Tensor:
    x, weight = tensors[:2]
    return x.new_empty(Options.from_flat(*given).geometry(x, weight).output_shape(x.shape[0]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, *given = inputs
    ctx.options, ctx.needed = Options.from_flat(*given), [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(output if ctx.options.relu else None, *tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    found = gradients(gradient, ctx.saved_tensors, ctx.options, ctx.needed, _recorded)
    return list(found), *[None] * len(ctx.options.flat())


def _recorded(tensors: tuple[Tensor, ...], options: Options) -> Tensor:
    return cast(Tensor, depthwise_conv2d(list(tensors), *options.flat()))


depthwise_conv2d.register_autograd(_backward, setup_context=_setup_context)
