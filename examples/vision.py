"""The functions of `op=vision`, which times a model with and without converted depthwise layers."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ops.depthwise import convert_

CLASSES = 1000
# Nothing is dropped at random, so that every step is the same function.
CONFIGS = {
    "convnext_t": transformers.ConvNextConfig,
    "mobilenet_v2": functools.partial(
        transformers.MobileNetV2Config, tf_padding=False, classifier_dropout_prob=0.0
    ),
    "efficientnet_b0": functools.partial(
        transformers.EfficientNetConfig,
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        dropout_rate=0.0,
        drop_connect_rate=0.0,
    ),
}


def inputs(case: Any) -> tuple[Tensor, nn.Module]:
    """A batch of images, and the model. A pass over that batch gives its batch norms their statistics."""
    shape = case.shape
    memory_format = torch.channels_last if shape.layout == "NHWC" else torch.contiguous_format
    model = transformers.AutoModelForImageClassification.from_config(CONFIGS[shape.model](num_labels=CLASSES))
    for norm in (one for one in model.modules() if isinstance(one, nn.BatchNorm2d)):
        norm.reset_parameters()  # EfficientNet's begin near zero, which leaves nothing of the input
    if shape.model == "efficientnet_b0":  # torch.compile would loop over the whole of its 1280x1280 window
        model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    model.to(case.device, memory_format=memory_format)
    x = torch.randn(shape.batch, 3, shape.side, shape.side).to(case.device, memory_format=memory_format)
    torch.optim.swa_utils.update_bn([x], model)
    return x, model


def plain(case: Any, x: Tensor, model: nn.Module, training: bool) -> Callable[[], Tensor]:
    return _step(case, x, copy.deepcopy(model).train(training), training)


def converted(case: Any, x: Tensor, model: nn.Module, training: bool) -> Callable[[], Tensor]:
    return _step(case, x, convert_(copy.deepcopy(model).train(training), fold=not training), training)


def compiled(case: Any, x: Tensor, model: nn.Module, training: bool) -> Callable[[], Tensor]:
    return _step(case, x, torch.compile(copy.deepcopy(model).train(training)), training)


def _step(case: Any, x: Tensor, model: Any, training: bool) -> Callable[[], Tensor]:
    torch.backends.cudnn.benchmark = True
    autocast = functools.partial(torch.autocast, x.device.type, case.dtype, case.dtype != torch.float32)

    def run() -> Tensor:
        """A training step leaves out the optimizer, so that every call computes the same."""
        model.zero_grad()
        with torch.set_grad_enabled(training), autocast():
            logits: Tensor = model(x).logits
        if training:
            nn.functional.cross_entropy(
                logits.float(), torch.arange(len(x), device=x.device) % CLASSES
            ).backward()
        return logits.detach().float()

    return run


def logits(x: Tensor, model: nn.Module, training: bool) -> Tensor:
    with torch.no_grad():
        result: Tensor = copy.deepcopy(model).double().train(training)(x.double()).logits
    return result
