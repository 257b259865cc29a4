import copy

import pytest
import torch

from ops import sparsity
from tests.kernels.sparsity.linear.support import converted, each_kind, twin_of
from tests.kernels.sparsity.support import FLOAT, HALF, assert_near
from tests.support import unavailable

NAME = "distilbert/distilbert-base-uncased"
DEFAULTS = {"block": sparsity.BlockSparseWeightConfig(), "int4": sparsity.Int4SemiSparseConfig()}
pytestmark = pytest.mark.xdist_group("pretrained")


@pytest.fixture(scope="module")
def pretrained():
    transformers = pytest.importorskip("transformers")
    try:
        model, tokenizer = (
            transformers.AutoModel.from_pretrained(NAME),
            transformers.AutoTokenizer.from_pretrained(NAME),
        )
    except OSError as error:
        unavailable(f"{NAME} cannot be had: {error}")
    return model.eval(), tokenizer(
        ["Two of every four weights are gone.", "It still runs."], padding=True, return_tensors="pt"
    )


@each_kind
def test_distilbert_matches_its_pruned_dense_twin(pretrained, kind, device):
    dtype, tokens = FLOAT if device.type == "cpu" else HALF, pretrained[1].to(device)
    dense = copy.deepcopy(pretrained[0]).to(device, dtype)
    sparse = converted(copy.deepcopy(dense), kind, DEFAULTS.get(kind))
    assert sum(isinstance(one, sparsity.SparseWeight) for one in sparse.parameters()) == 36
    twin = twin_of(sparse, dense)
    for mine, theirs in zip(sparse.modules(), twin.modules(), strict=True):
        if isinstance(mine, torch.nn.Linear):
            mine.register_forward_hook(lambda _, args, y, theirs=theirs: assert_near(y, theirs(*args)))
    with torch.no_grad():
        got, want = (model(**tokens).last_hidden_state for model in (sparse, twin))
    if kind != "int8":  # where a last bit of one layer changes a whole code of the next
        assert_near(got, want, torch.bfloat16 if dtype == HALF else FLOAT)
