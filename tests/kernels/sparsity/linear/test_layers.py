import copy
import gc
import io
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ops import sparsity
from ops.sparsity import SparseWeight
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.linear.support import CONFIGS, converted, each_kind, model, twin_of
from tests.kernels.sparsity.support import BFLOAT, FLOAT, HALF, assert_near


@each_kind
@pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT], ids=str)
@settings(max_examples=10)
@given(
    sides=st.tuples(*[st.sampled_from([1, 3, 37, 64, 130])] * 2),
    leading=st.sampled_from([(), (0,), (1,), (7,), (2, 0), (3, 2, 11)]),
    bias=st.booleans(),
)
def test_any_layer_and_input_match_the_dense_weight(kind, dtype, device, sides, leading, bias):
    torch.manual_seed(0)
    layer = nn.Linear(*sides, bias=bias, device=device, dtype=dtype)
    x = normal(*leading, 2 * sides[0], dtype=dtype, device=device)[..., ::2]
    dense = copy.deepcopy(layer)
    twin = twin_of(converted(layer, kind), dense)
    with torch.no_grad():
        got = layer(x)
        assert got.dtype == dtype
        torch.testing.assert_close(got, twin(x[None])[0], rtol=0, atol=max(8 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("blocksize", [3, 64])
def test_blocks_of_any_size_work_on_any_number_of_threads(blocksize):
    layer, before = nn.Linear(200, 330), torch.get_num_threads()
    converted(layer, "block", sparsity.BlockSparseWeightConfig(blocksize))
    x = normal(101, 200, dtype=FLOAT)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_near(layer(x), x.double() @ layer.weight.to_dense().double().t() + layer.bias)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("kind", "share"), [("semi", 0.57), ("int8", 0.33), ("int4", 0.21), ("block", 0.51)])
def test_the_weight_is_stored_compressed_and_the_dense_one_is_freed(kind, share, device):
    layer = nn.Linear(768, 256, device=device, dtype=HALF)
    dense = weakref.ref(layer.weight.untyped_storage())
    converted(layer, kind, sparsity.Int4SemiSparseConfig() if kind == "int4" else None)
    gc.collect()
    assert dense() is None
    held = sum(part.untyped_storage().nbytes() for part in layer.weight.stored.parts)
    assert held == layer.weight.stored_bytes <= share * 768 * 256 * 2


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_tiny_zero_and_huge_rows_in_half_are_quantised_like_any_other(kind, device):
    layer = nn.Linear(64, 4, device=device, dtype=HALF)
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([[1e-4], [0], [1], [65504]]) * torch.linspace(-1, 1, 64))
    sparsity.apply_fake_sparsity(layer)
    want = layer.weight.detach().float()
    error = (converted(layer, kind).weight.to_dense().float() - want).abs().amax(1)
    assert (error <= want.abs().amax(1) / {"int8": 127, "int4": 13}[kind]).all()


@each_kind
def test_gradients_reach_the_input_and_the_bias(kind, device):
    layer = converted(model(FLOAT, device), kind)[0]
    x, upstream = (normal(2, 5, side, dtype=FLOAT, device=device) for side in (70, 128))
    layer(x.requires_grad_()).backward(upstream)
    assert_near(x.grad, upstream @ layer.weight.to_dense())
    assert_near(layer.bias.grad, upstream.sum((0, 1)))


@each_kind
def test_a_model_survives_copying_saving_moving_and_converting_again(kind, device):
    sparse, x = converted(model(device=device), kind), normal(5, 70, device=device)
    want, state, whole = sparse(x), io.BytesIO(), io.BytesIO()
    torch.save(sparse.state_dict(), state)
    torch.save(sparse, whole)
    others = [copy.deepcopy(sparse), torch.load(io.BytesIO(whole.getvalue()), weights_only=False)]
    for assign in (False, True):
        others.append(converted(model(device=device, seed=1), kind, CONFIGS[kind]))
        loaded = torch.load(
            io.BytesIO(state.getvalue()), weights_only=True, map_location=device if assign else "cpu"
        )
        others[-1].load_state_dict(loaded, assign=assign)
    others += [copy.deepcopy(sparse).cpu().float().half().to(device), converted(sparse, kind)]
    for other in others:
        assert isinstance(other[0].weight, SparseWeight)
        assert repr(other) == repr(sparse)
        assert_same(other(x), want)
    assert f"bias=True, weight={sparse[0].weight.description})" in repr(sparse)


def test_a_state_with_another_number_of_blocks_or_a_dense_one_loads(device):
    sparse, fuller = converted(model(device=device), "block"), model(device=device, seed=1)
    x = normal(5, 70, device=device)
    sparse.load_state_dict(fuller.state_dict())
    assert_near(sparse(x), fuller(x))
    with pytest.raises(RuntimeError, match="not 2:4"):
        converted(model(device=device), "semi").load_state_dict(fuller.state_dict())


@each_kind
def test_a_model_compiles_into_one_graph(kind, device):
    sparse = converted(model(device=device), kind)
    torch.compiler.reset()
    compiled = torch.compile(sparse, backend="aot_eager", fullgraph=True)
    for rows in (3, 5):
        x = normal(2, rows, 70, device=device).requires_grad_()
        got, want = compiled(x), sparse(x)
        assert_same(got, want)
        assert_same(*(torch.autograd.grad(one.sum(), x) for one in (got, want)))


@each_kind
def test_inference_mode_and_autocast_work(kind, device):
    x = normal(5, 70, dtype=FLOAT, device=device)
    want = converted(model(FLOAT, device), kind)(x)
    with torch.inference_mode():
        sparse = converted(model(FLOAT, device), kind)
        assert_same(sparse(x), want)
        with torch.autocast(device.type, BFLOAT):
            assert sparse(x).dtype == BFLOAT
            assert_near(sparse(x), want)


@each_kind
@pytest.mark.gpu
@pytest.mark.pooled
def test_a_model_can_be_captured(kind):
    sparse, x, graph = (
        converted(model(device="cuda"), kind),
        normal(5, 70, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.no_grad():
        want = sparse(-x)
        with torch.cuda.graph(graph):
            got = sparse(x)
    x.neg_()
    graph.replay()
    assert_same(got, want)


@each_kind
def test_a_transformer_encoder_works_in_eval_mode(kind, device):
    torch.manual_seed(0)
    dense = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).to(device).eval()
    )
    sparse, x = converted(copy.deepcopy(dense), kind), normal(2, 5, 32, dtype=FLOAT, device=device)
    assert type(sparse.layers[0].self_attn.out_proj.weight) is nn.Parameter
    with torch.no_grad():
        assert_near(sparse(x), twin_of(sparse, dense)(x), HALF)
