import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from ops import sparsity
from ops.sparsity import SparseWeight, sparsify_
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.linear.support import CONFIGS, converted, each_kind, model
from tests.kernels.sparsity.support import FLOAT


def test_the_walk_is_depth_first_and_stops_at_a_match():
    @dataclass
    class Replace:
        by: type

    class Derived(Replace):
        pass

    sparsity.register_sparsify_handler(Replace)(lambda module, config: config.by())
    given, seen = nn.Sequential(model(), nn.ReLU()), []
    assert (
        sparsify_(given, Derived(nn.Identity), lambda module, name: seen.append(name) or name == "0.2")
        is given
    )
    assert seen == ["", "0", "0.0", "0.1", "0.2", "1"]
    assert type(given[0][2]) is nn.Identity
    assert type(sparsify_(nn.Linear(2, 2), Replace(nn.ReLU))) is nn.ReLU


def test_a_layer_that_is_not_2_4_is_named_with_the_cure_and_nothing_changes():
    given = model()
    sparsity.apply_fake_sparsity(given[0])
    parameters, text, values = list(given.parameters()), repr(given), copy.deepcopy(given.state_dict())
    with pytest.raises(ValueError, match=r"the layer '2\.0' .* not 2:4.*apply_fake_sparsity"):
        sparsify_(given, sparsity.semi_sparse_weight())
    assert [id(one) for one in given.parameters()] == [id(one) for one in parameters]
    assert repr(given) == text
    assert_same(given.state_dict(), values)


@each_kind
def test_tied_layers_stay_tied_and_a_tied_embedding_stays_dense(kind):
    first, second, embedding = nn.Linear(16, 16), nn.Linear(16, 16), nn.Embedding(16, 16)
    first.weight = second.weight = embedding.weight
    given = nn.Sequential(embedding, first, second, first).half()
    before = embedding.weight.detach().clone()
    converted(given, kind, filter_fn=lambda module, name: isinstance(module, nn.Linear))
    assert isinstance(first.weight, SparseWeight)
    assert first.weight is second.weight
    assert type(embedding.weight) is nn.Parameter
    assert torch.equal(embedding.weight, before)
    moved = copy.deepcopy(given).bfloat16()
    assert moved[1].weight is moved[2].weight
    assert moved(torch.tensor([1, 2])).dtype == torch.bfloat16


def test_a_float32_model_gets_one_warning():
    with pytest.warns(UserWarning, match="need half or bfloat16") as warned:
        sparsify_(model(FLOAT), CONFIGS["int8"])
    assert len(warned) == 1


def test_a_filter_can_convert_a_layer_again_to_another_kind():
    with pytest.warns(UserWarning, match="no layer"):
        given = sparsify_(converted(model(), "semi"), CONFIGS["int4"])
    sparsify_(given, CONFIGS["int8"], lambda module, name: name == "0")
    assert (given[0].weight.kind, given[2][0].weight.kind) == ("int8", "semi")


def test_fake_sparsity_ranks_by_true_magnitude_and_the_lower_index_wins():
    layer = nn.Linear(15, 1).half()
    layer.weight.data[0] = torch.tensor([1e-5, -3e-5, 2e-5, 0, 300, 400, -500, 260, 1, -1, 1, 1, 1, 2, 3])
    sparsity.apply_fake_sparsity(layer)
    assert layer.weight[0].nonzero().flatten().tolist() == [1, 2, 5, 6, 8, 9, 13, 14]


def test_the_blocks_of_least_norm_are_pruned():
    layer = nn.Linear(5, 4)
    layer.weight.data = torch.tensor([[1.0, 1, -3, -3, 4], [2, 2, 2, 2, 1]]).repeat_interleave(2, 0)
    sparsity.prune_blocks_(layer, 0.5, 2)
    assert layer.weight[::2].tolist() == [[0, 0, -3, -3, 4], [2, 2, 0, 0, 0]]


def with_nan():
    layer = nn.Linear(4, 4).half()
    layer.weight.data[0, 0] = torch.nan
    return layer


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: sparsify_(model(), sparsity.SemiSparseWeightConfig),
            TypeError,
            r"write SemiSparseWeightConfig\(\)",
        ),
        (lambda: sparsify_(model(), "int8"), TypeError, "config is a str, but the types with a handler"),
        (lambda: sparsify_([], CONFIGS["int8"]), TypeError, "model must be an nn.Module"),
        (lambda: sparsify_(model(), CONFIGS["int8"], "0"), TypeError, "filter_fn must be"),
        (
            lambda: sparsify_(model(), CONFIGS["int8"], lambda *_: True),
            ValueError,
            "itself .* not an nn.Linear",
        ),
        (lambda: sparsify_(model().double(), CONFIGS["int8"]), ValueError, "'0' .* torch.float64"),
        (lambda: sparsify_(model(device="meta"), CONFIGS["int8"]), ValueError, "no values yet"),
        (lambda: sparsify_(with_nan(), CONFIGS["int4"]), ValueError, "NaN"),
        (
            lambda: sparsify_(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), CONFIGS["block"]),
            ValueError,
            "parametrisation",
        ),
        (lambda: sparsity.BlockSparseWeightConfig(0), ValueError, "blocksize"),
        (lambda: sparsity.Int4SemiSparseConfig(6), ValueError, "group_size"),
        (lambda: sparsity.prune_blocks_(model(), 80), ValueError, "sparsity must be from 0 to 1"),
        (lambda: converted(model(), "semi")(normal(2, 64)), ValueError, "takes 70 features"),
        (
            lambda: converted(model(), "semi")(normal(2, 70, dtype=FLOAT)),
            ValueError,
            "input is torch.float32",
        ),
        (lambda: converted(model(), "semi")[0].weight * 2, NotImplementedError, "to_dense"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
