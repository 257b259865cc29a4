import warnings

import pytest
import torch
from torch import nn

from ops import sparsity
from ops.sparsity.linear import codes
from tests.kernels.sparsity.support import HALF

CONFIGS = {
    "semi": sparsity.SemiSparseWeightConfig(),
    "block": sparsity.BlockSparseWeightConfig(16),
    "int8": sparsity.Int8SemiSparseConfig(),
    "int4": sparsity.Int4SemiSparseConfig(32),
}
each_kind = pytest.mark.parametrize("kind", CONFIGS)


def model(dtype=HALF, device="cpu", seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(70, 128), nn.GELU(), nn.Sequential(nn.Linear(128, 37, bias=False))).to(
        device, dtype
    )


def converted(module, kind, config=None, filter_fn=None):
    if kind == "semi":
        sparsity.apply_fake_sparsity(module, filter_fn)
    elif kind == "block":
        sparsity.prune_blocks_(module, 0.5, (config or CONFIGS[kind]).blocksize, filter_fn)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this model ")
        return sparsity.sparsify_(module, config or CONFIGS[kind], filter_fn)


def with_rounded_inputs(layer):
    """Makes a dense layer quantise its inputs, as an int8 one does."""

    def rounded(module, args):
        signed, scales = codes.of_input(args[0].flatten(0, -2))
        return (signed * scales).to(args[0].dtype).view_as(args[0])

    layer.register_forward_pre_hook(rounded)


def twin_of(sparse, dense):
    """`dense` with the weights that `sparse` stands for."""
    dense.load_state_dict(sparse.state_dict())
    for name, layer in sparse.named_modules():
        if getattr(getattr(layer, "weight", None), "kind", None) == "int8":
            with_rounded_inputs(dense.get_submodule(name))
    return dense
