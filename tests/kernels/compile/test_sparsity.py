"""2:4 matrices inside a graph, and across its edges."""

import pytest
import torch
from torch.nn.functional import gelu, linear, silu

from ops.backend.runtime import cusparselt
from ops.sparsity import (
    Sparse24Tensor,
    product,
    sparse24_largest_mask_2d,
    sparsify24,
    sparsify24_like,
    sparsify24_ste,
)
from tests.kernels.compile.support import assert_compiles, assert_registered_rightly, outcome
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.conftest import launched  # noqa: F401
from tests.kernels.sparsity.support import FLOAT, HALF, assert_near
from tests.kernels.sparsity.test_products import stand_in_plan

OPERATORS = torch.ops.opsweep

# Each takes `x` of (rows, 24), `w` of (40, 24) and `b` of (40,).
MODELS = {
    "weight": lambda x, w, b: linear(x, sparsify24(w, gradient="24dense"), b),
    "leading_dimensions": lambda x, w, b: linear(torch.stack([x, -x]), sparsify24(w), b),
    "activations": lambda x, w, b: sparsify24(linear(x, w, b), gelu=True) @ w,
    "after_a_sparse_weight": lambda x, w, b: sparsify24(linear(x, sparsify24(w), b)) @ w,
    "after_a_full_bias": lambda x, w, b: sparsify24(torch.addmm(x, x, w[:24])) @ w.t() + b,
    "ste": lambda x, w, b: x @ sparsify24_ste(w, "causal1122", bw_mul0=0.5).t() + b,
    "rows_alone": lambda x, w, b: (x @ (s := sparsify24(w, "largest_notranspose")).t() + b) @ s,
    "like": lambda x, w, b: linear(sparsify24_like(2 * x, sparsify24(x)), w, b),
    "like_dense": lambda x, w, b: linear(sparsify24_like(x.t(), sparsify24(x).t(), out_dense=True).t(), w, b),
    "mask": lambda x, w, b: linear(x * sparse24_largest_mask_2d(x), w, b),
    "pointwise": lambda x, w, b: linear((s := sparsify24(2 * x)) + silu(s).relu() * 0.5, w, b),
    "gate": lambda x, w, b: linear(gelu(sparsify24(x)) * w[0], w, b),
    "gate_of_an_input": lambda x, w, b: linear(sparsify24(x.detach()) * x, w, b),
    "dense_again": lambda x, w, b: linear(sparsify24(x).t().to_dense().t() + sparsify24(x).sum(0), w, b),
    "returned": lambda x, w, b: (sparsify24(linear(x, w, b)), sparsify24(w).t()),
}


@pytest.fixture(params=["cpu", "stand_in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "stand_in":
        monkeypatch.setattr(cusparselt, "plan", stand_in_plan)
        monkeypatch.setattr(product, "abilities", lambda device: product.Abilities(None, True, True))
        monkeypatch.setattr(product, "WITH_CORES", ("cpu",))
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def inputs(device, rows=16, dtype=HALF):
    """Multiples of 1/4 sum exactly, so a product's mask does not depend on who computes it."""
    shapes = enumerate([(rows, 24), (40, 24), (40,)])
    drawn = [normal(*shape, dtype=dtype, device=device, seed=seed) for seed, shape in shapes]
    return [(one.mul(4).round() / 4).requires_grad_() for one in drawn]


def near_on_a_gpu(got, want):
    """Where a graph makes a gradient dense, or joins two steps, a GPU's sums are in another order."""
    (assert_near if want.is_cuda else assert_same)(got, want)


@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients_are_the_eager_ones(name, device):
    assert_compiles(MODELS[name], inputs(device), same=near_on_a_gpu)


@pytest.mark.parametrize("name", ["leading_dimensions", "activations", "ste", "pointwise", "returned"])
def test_one_graph_serves_any_number_of_rows(name, device):
    calls = [inputs(device, rows) for rows in (16, 37, 130)]
    assert_compiles(MODELS[name], *calls, dynamic=True, same=near_on_a_gpu)


@pytest.mark.parametrize("name", ["activations", "pointwise"])
def test_float_matrices(name, device):
    assert_compiles(MODELS[name], inputs(device, dtype=FLOAT), same=near_on_a_gpu)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_transpose_is_made_when_it_is_needed(mode, device):
    with mode():
        x, w, _ = inputs(device)
        assert_compiles(lambda x, w: linear(x, s := sparsify24(w)) @ s, (x, w), same=near_on_a_gpu)
        assert_compiles(lambda x, s: linear(x, s) @ s, (x, sparsify24(w)), same=near_on_a_gpu)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_takes_a_sparse_matrix_and_gives_its_gradient(dynamic, device):
    def layer(x, sparse, b):
        return linear(x, gelu(sparse), b)

    def with_layer(run):
        return outcome(lambda x, w, b: run(x, sparsify24(w), b), inputs(device))

    got = with_layer(torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=dynamic))
    for ours, eager in zip(got, with_layer(layer), strict=True):
        for pair in zip(ours, eager, strict=True):
            near_on_a_gpu(*pair)


def test_sparse_matrices_and_sparse_gradients_cross_a_break_in_the_graph(device):
    def model(x, w, b):
        first = sparsify24(linear(x, w, b))
        second = silu(first)
        torch._dynamo.graph_break()
        both = first + second
        torch._dynamo.graph_break()
        return gelu(both * first) @ w

    got, want = (outcome(run, inputs(device)) for run in (torch.compile(model, backend="aot_eager"), model))
    for pair in zip((*got[0], *got[1]), (*want[0], *want[1]), strict=True):
        assert_near(*pair)


def test_a_graph_of_two_matrices_of_one_pattern_refuses_two_patterns(device):
    x = normal(16, 24, device=device)
    sparse, add = sparsify24(x), torch.compile(lambda a, b: a + b, fullgraph=True, backend="aot_eager")
    assert_same(add(sparse, sparse * 2).to_dense(), (sparse * 3).to_dense())
    with pytest.raises((RuntimeError, ValueError), match="different patterns"):
        add(sparse, sparsify24(-x))


def test_a_graph_returns_a_sparse_tensor_that_eager_code_can_use(device):
    x = inputs(device)[0]
    sparse = torch.compile(sparsify24, fullgraph=True, backend="aot_eager")(x)
    assert isinstance(sparse, Sparse24Tensor)
    got, want = (torch.autograd.grad(gelu(one).sum(), x) for one in (sparse, sparsify24(x)))
    assert_same(got, want)


def test_the_products_before_a_sparse_gradient_are_sparse(device, monkeypatch):
    taken, real = [], product._on_tensor_cores
    monkeypatch.setattr(product, "_on_tensor_cores", lambda *args: taken.append(1) or real(*args))
    compiled = torch.compile(MODELS["activations"], fullgraph=True, backend="aot_eager")
    counts = []
    for run in (MODELS["activations"], MODELS["activations"], compiled):  # the first may try the device
        taken.clear()
        outcome(run, inputs(device))
        counts.append(len(taken))
    assert counts[2] == counts[1] == (0 if product.why_dense(device, HALF) else 5)


@pytest.mark.xdist_group("emulated_sparsity")
def test_gelu_stays_fused_with_the_cuda_kernels(launched):  # noqa: F811
    assert_compiles(MODELS["activations"], inputs("cpu"))
    for step in ("gelu", "gelu_backward"):
        assert sum(name.endswith(step) for name in launched) == 2  # compiled, and eager


def test_inductor_trains_both_kinds_of_sparse_layer(device):
    def model(x, w, b):
        return MODELS["activations"](x, w, b), MODELS["weight"](x, w, b), MODELS["mask"](x, w, b)

    assert_compiles(model, inputs(device), backend="inductor", same=assert_near)


@pytest.mark.parametrize("rows", [1, 37, 64])
def test_the_operators_are_registered_rightly(rows, device):
    x, dense = normal(24, rows, device=device).t(), normal(24, 8, device=device)
    (masks, *_), (form, _) = sparsify24(x).matrix
    assert_registered_rightly(OPERATORS.sparse24_choose, x, "greedy", False)
    assert_registered_rightly(OPERATORS.sparse24_sparsify, x, "greedy", False, True, "")
    assert_registered_rightly(OPERATORS.sparse24_compress, x, masks, False, "", None)
    assert_registered_rightly(OPERATORS.sparse24_apply, x.t(), masks, True, 0.0, 1.0)
    assert_registered_rightly(OPERATORS.sparse24_expand, form, rows, 24)
    for transposed in (False, True):
        assert_registered_rightly(OPERATORS.sparse24_product, form, rows, dense, transposed, None)
