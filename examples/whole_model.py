"""The functions of `op=whole_model`, which times a converted model beside its dense form."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ops import sparsity


def inputs(case: Any) -> tuple[Tensor, nn.Module]:
    """An input and the dense model. Put your own model here."""
    width = case.shape.width
    layers = (
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        for _ in range(case.shape.depth)
    )
    model = nn.Sequential(*layers).to(case.device, case.dtype).eval().requires_grad_(False)
    return torch.randn(1, case.shape.tokens, width).to(case.device, case.dtype), model


def convert(model: nn.Module, config: str) -> nn.Module:
    model = copy.deepcopy(model)
    if config == "semi":
        sparsity.apply_fake_sparsity(model)
        return sparsity.sparsify_(model, sparsity.SemiSparseWeightConfig())
    if config == "block":
        sparsity.prune_blocks_(model, 0.8)
        return sparsity.sparsify_(model, sparsity.BlockSparseWeightConfig())
    return sparsity.sparsify_(
        model, {"int8": sparsity.Int8SemiSparseConfig, "int4": sparsity.Int4SemiSparseConfig}[config]()
    )


def dense(x: Tensor, model: nn.Module, config: str) -> Tensor:
    return model(x)


def sparse(case: Any, x: Tensor, model: nn.Module, config: str) -> Callable[[], Tensor]:
    return functools.partial(convert(model, config), x)


def pruned_twin(x: Tensor, model: nn.Module, config: str) -> Tensor:
    return twin_of(model, config)(x)


def twin_of(model: nn.Module, config: str) -> nn.Module:
    """The dense model, with the weights that the converted one stands for."""
    twin = convert(model, config)
    for layer in twin.modules():
        if isinstance(getattr(layer, "weight", None), sparsity.SparseWeight):
            layer.weight = nn.Parameter(layer.weight.to_dense(), requires_grad=False)
    return twin
