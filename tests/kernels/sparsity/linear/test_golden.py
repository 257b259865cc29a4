import torch
from torch import nn

from ops import sparsity
from ops.sparsity.linear import codes, quantized
from tests.kernels.embeddings.support import assert_same
from tests.kernels.sparsity.linear.support import converted
from tests.kernels.sparsity.support import assert_near, each_golden, load


def layer_of(stored):
    dtype, weight = getattr(torch, stored["dtype"]), stored["weight"]
    layer = nn.Linear(*weight.shape[::-1], bias="bias" in stored, device=weight.device, dtype=dtype)
    layer.load_state_dict({name: stored[name] for name in layer.state_dict()})
    return layer


@each_golden("fake")
def test_pruning_matches_torchao(file, device):
    layer = layer_of(stored := load(file, device))
    weight = layer.weight
    sparsity.apply_fake_sparsity(layer)
    assert layer.weight is weight
    assert_same(weight.detach(), stored["pruned"])
    assert_same(converted(layer, "semi").weight.to_dense(), stored["pruned"])


@each_golden("block")
def test_blocks_match_torchao(file, device):
    layer = layer_of(stored := load(file, device))
    weight = sparsity.sparsify_(layer, sparsity.block_sparse_weight(stored["blocksize"])).weight
    assert_same([weight.starts, weight.columns], [stored["crow_indices"], stored["col_indices"]])
    assert_same(weight.blocks.mT, stored["values"])
    assert_near(layer(stored["x"]), stored["y"])


@each_golden("int8")
def test_int8_matches_torchao(file, device):
    layer = layer_of(stored := load(file, device))
    assert_same(quantized.pruned(layer.weight.detach()), stored["pruned"])
    weight, scales = converted(layer, "int8").weight, stored["w_scale"].float()[:, None]
    assert_same(weight.scales.t()[: len(scales)], scales)
    assert_same(weight.float().to_dense(), stored["w_q"] * scales)
    signed, scales = codes.of_input(stored["x"])
    assert_same([signed.to(torch.int8), scales[:, 0]], [stored["x_q"], stored["x_scale"]])
    assert_near(layer(stored["x"]), stored["y"])


@each_golden("int4")
def test_int4_matches_torchao(file, device):
    layer = layer_of(stored := load(file, device))
    size, scales = stored["group_size"], stored["w_scale"].float()
    weight = converted(layer, "int4", sparsity.Int4SemiSparseConfig(size)).weight
    assert_same(weight.scales.t()[: len(scales)], scales)
    assert_same(weight.float().to_dense(), (stored["w_q"].float() - 8) * scales.repeat_interleave(size, 1))
    assert_near(layer(stored["x"]), stored["y"])
