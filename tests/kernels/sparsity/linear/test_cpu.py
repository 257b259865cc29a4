import subprocess
import sys

import pytest
import torch
from torch import nn

from ops import sparsity
from ops.sparsity.linear import codes, cpu
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.linear.support import converted
from tests.kernels.sparsity.support import FLOAT, HALF, assert_near
from tests.support.command import environment

KINDS = "semi", "int8", "int4"
BFLOAT = torch.bfloat16


def layer_of(kind, dtype, inputs=300, outputs=137, config=None):
    torch.manual_seed(0)
    return converted(nn.Linear(inputs, outputs).to(dtype).requires_grad_(False), kind, config)


def check(layer, row_counts=(1, 2, 7, 13)):
    weight = layer.weight.float().to_dense()
    for rows in row_counts:
        x = normal(rows, layer.in_features, dtype=layer.weight.dtype)
        wide = torch.mul(*codes.of_input(x)) if layer.weight.kind == "int8" else x.float()
        assert_near(layer(x), nn.functional.linear(wide, weight, layer.bias.float()).to(x.dtype))


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, BFLOAT) for kind in KINDS), ("semi", HALF), ("semi", FLOAT)], ids=str
)
def test_each_number_of_rows_gives_the_restored_weights_product(kind, dtype):
    check(layer_of(kind, dtype))


def test_groups_that_end_within_a_vector_have_their_own_scales():
    check(layer_of("int4", BFLOAT, config=sparsity.Int4SemiSparseConfig(20)), (1, 13))


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_threads_and_panels_share_a_layer(kind, is_native, monkeypatch):
    monkeypatch.setattr(cpu.backend, "multiplies_bfloat16", lambda: is_native)
    monkeypatch.setattr(cpu.backend, "count_parts", lambda work, grain: 3)
    monkeypatch.setattr(cpu, "PANEL_BYTES", 1)
    check(layer_of(kind, BFLOAT), (1, 13))


@pytest.mark.parametrize("dtype", [BFLOAT, HALF, FLOAT], ids=str)
def test_an_input_is_rounded_to_the_codes_that_torch_gives(dtype):
    layer = nn.Linear(64, 64, bias=False, dtype=dtype)
    layer.weight.data = torch.eye(64, dtype=dtype) * 127.5
    x = normal(4, 64, dtype=dtype) * torch.tensor([[1], [1e-6], [3], [0]]).to(dtype)
    want = (torch.mul(*codes.of_input(x)) * 127).to(dtype)
    assert_same(converted(layer, "int8")(x), want)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_stays_in_its_row(kind):
    x = normal(3, 300, dtype=BFLOAT)
    x[1] = torch.nan
    assert layer_of(kind, BFLOAT)(x).isnan().float().mean(1).tolist() == [0, 1, 0]


def test_a_cpu_with_narrow_vectors_gives_the_same():
    script = f"from {__name__} import *; check(layer_of('int4', HALF), (1, 13))"
    env = environment(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
