"""A process's first call, and a caller's mistakes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ops import calibration, embeddings, sparsity
from ops.depthwise import depthwise_conv2d
from tests.kernels.embeddings.support import assert_same, bags, normal

FIRST_CALL = """
import sys, torch
from ops import calibration, depthwise, embeddings, sparsity

assert not {"numba", "torch._dynamo"} & set(sys.modules)
device = sys.argv[1]
bags = embeddings.TableBatchedEmbeddingBag.from_float([torch.randn(9, 8, device=device)], "int4")

def model(x, table, offsets):
    packed = embeddings.quantize_rowwise(bags(offsets[:-1], offsets))
    return (
        calibration.histogram_binning_calibration(x, table, table / 4, 0.4),
        embeddings.dequantize_rowwise(embeddings.merge_pooled_embeddings([packed], 3, "cpu")),
        depthwise.depthwise_conv2d(x.view(1, 4, 8, 8), x[:4, :9].reshape(4, 1, 3, 3)),
        torch.nn.functional.linear(x, sparsity.sparsify24(x)),
    )

x = torch.randn(16, 16, device=device).round().half()
inputs = x, torch.ones(8, device=device).double(), torch.arange(4, device=device)
got = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
torch.testing.assert_close(got, model(*inputs), rtol=0, atol=0)
"""


def test_the_first_call_of_a_process_may_be_a_compiled_one(device):
    command = [sys.executable, "-c", FIRST_CALL, str(device)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


X, TABLE = normal(8, 12), torch.ones(4).double()
IMAGE, FILTER = normal(1, 4, 8, 8), normal(4, 1, 3, 3)
TABLES, (INDICES, OFFSETS) = bags([8, 20], "int4")
BAGS, RECORDED = embeddings.TableBatchedEmbeddingBag(*TABLES), X.clone().requires_grad_()
MISTAKES = {
    "x requires a gradient": lambda: embeddings.quantize_rowwise(RECORDED),
    "bin_num_examples must be a tensor": lambda: calibration.histogram_binning_calibration(X, None, TABLE, 1),
    "bin_num_positives has 3": lambda: calibration.histogram_binning_calibration(X, TABLE, TABLE[1:], 1),
    "positive_weight must be a num": lambda: calibration.histogram_binning_calibration(X, TABLE, TABLE, "1"),
    "bits must be 8 or 4 or 2": lambda: embeddings.quantize_rowwise(X, 3),
    "dims add up to 8": lambda: embeddings.quantize_tables(X, [4, 4]),
    "packed must be torch.uint8": lambda: embeddings.dequantize_rowwise(X),
    "offsets must have 2": lambda: BAGS(INDICES, OFFSETS[1:]),
    "indices must be torch.int64": lambda: BAGS(INDICES.float(), OFFSETS),
    "uncat_dim_size=7": lambda: embeddings.merge_pooled_embeddings([X], 7, "cpu"),
    "target_device must be a device": lambda: embeddings.all_to_one_device([X], "there"),
    "stride must be at least 1": lambda: depthwise_conv2d(IMAGE, FILTER, stride=0),
    "dilation must be an integer": lambda: depthwise_conv2d(IMAGE, FILTER, dilation=1.5),
    "padding must be": lambda: depthwise_conv2d(IMAGE, FILTER, padding="same"),
    "tile_rows must be at least 1": lambda: depthwise_conv2d(IMAGE, FILTER, tile_rows=0),
    "weight has 3": lambda: depthwise_conv2d(IMAGE, FILTER[1:]),
    "scale must have one entry": lambda: depthwise_conv2d(IMAGE, FILTER, scale=X[0]),
    "algo must be": lambda: sparsity.sparsify24(X, "best"),
    "x must be torch.float16": lambda: sparsity.sparsify24(X.double()),
    "pattern must be a Sparse24Tensor": lambda: sparsity.sparsify24_like(X, X),
    "cannot be multiplied": lambda: sparsity.sparsify24(X) @ X,
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(words):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
        torch.compile(MISTAKES[words], fullgraph=True, backend="aot_eager")()
    assert words in str(caught.value).partition("from user code")[0]


def test_a_graph_that_is_only_captured_runs_the_eager_code():
    def model(x):
        sparse = sparsity.sparsify24(x)
        return embeddings.merge_pooled_embeddings([x, sparse @ x.t()], 8, "cpu")

    assert_same(torch.compile(model, fullgraph=True, backend="eager")(X), model(X))


def test_a_function_that_is_compiled_in_pieces_works_after_a_mistake():
    compiled = torch.compile(lambda x, bits: embeddings.quantize_rowwise(2 * x, bits), backend="aot_eager")
    with pytest.raises(ValueError, match="bits must be"):
        compiled(X, 3)
    assert_same(compiled(X, 4), embeddings.quantize_rowwise(2 * X, 4))
