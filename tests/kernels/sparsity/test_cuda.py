import re

import pytest
import torch
from torch.nn import functional

from ops.backend.runtime import cusparselt
from ops.sparsity import mlp, product, reference, sparsify24, sparsify24_like
from ops.sparsity.layout import ALGORITHMS
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.support import BFLOAT, FLOAT, HALF, assert_near

pytest.importorskip("numba_cuda")
from ops.sparsity import cuda

gpu, pooled = pytest.mark.gpu, pytest.mark.pooled
GREEDY = ALGORITHMS[""]
KERNELS = [
    cuda._compress(BFLOAT, GREEDY, 2, "gelu"),
    cuda._compress(HALF, None, 1, "gelu_backward"),
    cuda._apply(HALF, True, False, False),
    cuda._add_masked(BFLOAT),
    cuda._choose(FLOAT, GREEDY),
    cuda._expand(),
]


@pytest.mark.xdist_group("emulated_sparsity")
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_compiles_without_a_gpu_and_stays_in_registers(kernel, capability):
    code = kernel.code(capability)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", code.resources)) == {"0"}


@pytest.mark.xdist_group("emulated_sparsity")
def test_both_directions_are_one_launch(launched):
    assert len(sparsify24(normal(68, 72)).matrix.forms) == 2
    assert len(launched) == 1


@gpu
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("shape", [(520, 328), (67, 130)], ids=str)
def test_gives_the_same_bits_as_the_cpu(algo, shape):
    on_gpu, on_cpu = (sparsify24(normal(*shape, device=device), algo).matrix for device in ("cuda", "cpu"))
    assert_same(on_gpu.pattern.masks, on_cpu.pattern.masks)
    assert_same(*([form.view(torch.int16) for form in one.forms] for one in (on_gpu, on_cpu)))


@gpu
def test_products_run_on_the_sparse_tensor_cores_with_kept_plans():
    if torch.cuda.get_device_capability() == (9, 0):
        assert product.abilities(torch.device("cuda", 0)) == (None, True, True)
    x, weight = normal(16, 128, device="cuda"), normal(192, 128, device="cuda", seed=1)
    functional.linear(x, sparsify24(weight), weight[:, 0])
    before, bias = cusparselt.plan.cache_info(), normal(192, device="cuda", seed=2)
    got = functional.linear(x, sparsify24(weight), bias)
    assert cusparselt.plan.cache_info()[:2] == (before.hits + 1, before.misses)
    assert_near(got, functional.linear(x, reference.sparsify(weight), bias))


@gpu
def test_another_layout_falls_back_to_torchs_compression(monkeypatch):
    monkeypatch.setattr(product, "abilities", lambda device: product.Abilities())
    x, weight = normal(5, 70, device="cuda"), normal(37, 70, device="cuda", seed=1)
    got = functional.linear(x, sparsify24(weight), weight[:, 0])
    assert_near(got, functional.linear(x, reference.sparsify(weight), weight[:, 0]))


@gpu
@pooled
@pytest.mark.parametrize("model", [mlp.act24, mlp.w24])
def test_a_training_step_can_be_captured(model):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x, weight, bias = (
            normal(*size, device="cuda").mul(0.1).requires_grad_() for size in [(64, 64)] * 2 + [(64,)]
        )
        arguments = x, mlp.Layer(weight, bias), mlp.Layer(weight, bias), normal(64, 64, device="cuda")
        model(*arguments)
        with torch.cuda.graph(graph, stream=stream):
            got = model(*arguments)
        weight.data.copy_(weight.t().clone())
        graph.replay()
        want = model(*arguments)
        assert_same(
            *({name: one for name, one in result.items() if name != "kept"} for result in (got, want))
        )


@gpu
@pooled
def test_more_than_2_to_the_31_elements_work(free_gib):
    free_gib(20)
    x, last = torch.zeros(2**16 + 64, 2**15, dtype=HALF, device="cuda"), normal(64, 2**15, device="cuda")
    x[-64:] = last
    sparse, want = sparsify24(x), reference.sparsify(last)
    assert_same(sparsify24_like(x, sparse, out_dense=True)[-64:], want)
    assert_same(sparse.to_dense()[-64:], want)
    assert_same(sparse.t().to_dense()[:, -64:], want.t())
