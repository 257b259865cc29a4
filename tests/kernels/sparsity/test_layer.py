"""`Sparse24Linear`, and the activations that go with it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from ops.backend.runtime import tma_tiles
from ops.sparsity import (
    SemiSparseWeightConfig,
    Sparse24Linear,
    Sparse24Tensor,
    matrix,
    reference,
    row_major,
    sparsify24,
    sparsify24_like,
    sparsify24_ste,
    sparsify_,
    swap_sparse24_,
    unswap_sparse24_,
)
from ops.sparsity.layer import BY_MAGNITUDE
from ops.sparsity.linear import formats
from tests.kernels.compile.support import assert_compiles
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.support import BFLOAT, FLOAT, HALF, assert_near

each_dtype = pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)


@pytest.fixture
def packings(monkeypatch):
    calls, sparsified = [], matrix.sparsified
    monkeypatch.setattr(matrix, "sparsified", lambda *args: calls.append(1) or sparsified(*args))
    return calls


def expected_of(layer, x):
    return functional.linear(
        x.double(), reference.sparsify(layer.weight, BY_MAGNITUDE).double(), layer.bias.double()
    )


@each_dtype
@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 4), (0, 3)], ids=str)
def test_it_is_the_layer_with_its_largest_weights_at_any_rank(leading, dtype, device):
    layer = Sparse24Linear(70, 24, device=device, dtype=dtype)
    x = normal(*leading, 70, dtype=dtype, device=device).requires_grad_()
    upstream, leaves = normal(*leading, 24, dtype=dtype, device=device, seed=1), (x, *layer.parameters())
    outcomes = [
        (y, *torch.autograd.grad(y, leaves, upstream.to(y.dtype))) for y in (layer(x), expected_of(layer, x))
    ]
    for got, want in zip(*outcomes, strict=True):
        assert_near(got, want)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request, monkeypatch):
    pytest.importorskip("numba_cuda")
    from ops.sparsity.linear import cuda

    if request.param == "emulated":
        request.getfixturevalue("launched")
        monkeypatch.setattr(row_major, "_has_kernel", lambda weight: True)
        monkeypatch.setattr(formats, "_kernels", lambda device: cuda)
    elif not tma_tiles.is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    yield torch.device("cuda" if request.param == "cuda" else "cpu")
    cuda._plan.cache_clear()
    tma_tiles.tensor_map.cache_clear()


@pytest.mark.parametrize("autocast", [False, True])
def test_on_hopper_both_passes_are_row_major_and_have_second_derivatives(autocast, hopper):
    dtype = FLOAT if autocast else HALF
    layer = Sparse24Linear(70, 26, device=hopper, dtype=dtype)
    layer.weight.data = layer.weight.half().to(dtype)
    x = normal(2, 5, 70, dtype=dtype, device=hopper).requires_grad_()
    upstream, leaves = normal(2, 5, 26, device=hopper, seed=1), (x, *layer.parameters())
    with torch.autocast(hopper.type, HALF, autocast):
        ours = layer(x).relu_()
    assert ours.dtype == HALF
    outcomes = []
    for y in (ours, expected_of(layer, x) * (ours > 0)):
        usual = torch.autograd.grad(y, leaves, upstream.to(y.dtype), retain_graph=True)
        first = torch.autograd.grad(y, leaves, upstream.to(y.dtype), create_graph=True)
        outcomes.append((y, *usual, *first, *torch.autograd.grad(first[0].square().sum(), layer.weight)))
    assert all(one.is_contiguous() for one in outcomes[0][:4])
    for got, want in zip(*outcomes, strict=True):
        assert_near(got.half(), want)


def test_a_wrong_input_is_named():
    with pytest.raises(ValueError, match=r"input has the shape \[2, 15\], but in_features is 16"):
        Sparse24Linear(16, 8)(torch.ones(2, 15))
    with pytest.raises(ValueError, match=r"input is torch\.float16, but the layer is torch\.float32"):
        Sparse24Linear(16, 8)(torch.ones(2, 16).half())


@pytest.mark.parametrize(("dtype", "inputs"), [(HALF, 72), (BFLOAT, 136), (HALF, 70)], ids=str)
def test_micro_batches_add_up_to_the_same_bits_as_masking_and_then_adding(dtype, inputs, hopper, monkeypatch):
    layer, maskings, masked = Sparse24Linear(inputs, 134, device=hopper, dtype=dtype), [], matrix.masked
    batches = normal(3, 5, inputs, dtype=dtype, device=hopper)
    first, *others = (torch.autograd.grad(layer(x).square().sum(), layer.weight)[0] for x in batches)
    monkeypatch.setattr(matrix, "masked", lambda *args: maskings.append(1) or masked(*args))
    for x in batches:
        layer(x).square().sum().backward()
    assert_same(layer.weight.grad, sum(others, first))
    assert len(maskings) == (3 if inputs % 8 else 1)


def test_whoever_else_sees_a_gradient_sees_it_masked(hopper):
    layer, x, seen = Sparse24Linear(64, 8, device=hopper, dtype=HALF), normal(5, 64, device=hopper), []
    layer(x).sum().backward()
    once = layer.weight.grad.clone()
    layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    layer(x).sum().backward()
    (layer(x) + layer(x)).sum().backward()
    seen += torch.autograd.grad(layer(x).sum(), layer.weight)
    layer.weight.register_hook(seen.append)
    layer(x).sum().backward()
    assert {type(one) for one in seen} == {torch.Tensor}
    assert_same(seen[:4], [2 * once, 4 * once, once, once])


def test_a_sparse_gradient_and_a_sparse_input_reach_the_layer(hopper):
    first, second = (Sparse24Linear(64, 64, device=hopper, dtype=HALF) for _ in range(2))
    x = normal(8, 64, device=hopper).requires_grad_()
    hidden = sparsify24(first(x))
    dense = expected_of(first, x) * (hidden.to_dense() != 0)
    got, want = (
        torch.autograd.grad(y.sum(), (x, first.weight)) for y in (second(hidden), expected_of(second, dense))
    )
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


def test_micro_batches_share_one_packed_weight(packings, device):
    layer, x = Sparse24Linear(64, 32, device=device, dtype=HALF), normal(4, 8, 64, device=device)
    optimizer, twin = torch.optim.SGD(layer.parameters(), 0.01), copy.deepcopy(layer)
    for step in (1, 2, 3):
        optimizer.zero_grad()
        for batch in x:
            layer(batch).sum().backward()
        assert len(packings) == step
        twin.load_state_dict(layer.state_dict())
        assert_near(layer.weight.grad, torch.autograd.grad(expected_of(twin, x).sum(), twin.weight)[0])
        optimizer.step()


CHANGES = {
    "fused optimizer": lambda layer: torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step(),
    "in place": lambda layer: layer.weight.detach().neg_(),
    "through data": lambda layer: layer.weight.data.sub_(layer.weight.grad),
    "one row": lambda layer: layer.weight.data[3].zero_(),
    "permuted": lambda layer: layer.weight.data.copy_(layer.weight.data.roll(1, 1)),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(1)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.flip(1))),
    "state": lambda layer: layer.load_state_dict(nn.Linear(64, 32).state_dict()),
    "dtype": lambda layer: layer.half(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_every_change_of_the_weight_is_seen(change, device):
    layer, x = Sparse24Linear(64, 32, device=device), normal(8, 64, dtype=FLOAT, device=device)
    layer(x).sum().backward()
    change(layer)
    layer.zero_grad()
    assert_near(layer(x := x.to(layer.weight.dtype)), expected_of(layer, x))


def test_under_autocast_the_gradient_has_the_weights_dtype_and_ste_reaches_pruned_weights(device):
    layer, x = (
        Sparse24Linear(64, 32, device=device, gradient="ste"),
        normal(8, 64, dtype=FLOAT, device=device),
    )
    with torch.autocast(device.type, torch.bfloat16):
        layer(x).sum().backward()
    assert layer.weight.grad.dtype == FLOAT
    assert_near(layer.weight.grad, x.sum(0).expand(32, 64), torch.bfloat16)


def test_swapping_keeps_parameters_and_state_and_leaves_a_tied_head():
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 20, bias=False))
    model[2].weight = model[0].weight
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert swap_sparse24_(model) is model
    assert list(map(type, model)) == [nn.Embedding, Sparse24Linear, nn.Linear]
    assert (list(map(id, model.parameters())), list(model.state_dict())) == (list(map(id, parameters)), keys)
    with pytest.raises(ValueError, match=r"the layer '0' .* not a plain nn.Linear"):
        swap_sparse24_(model, lambda module, name: name in ("0", "2"))
    assert type(model[2]) is nn.Linear
    with pytest.warns(UserWarning, match="no layer"):
        swap_sparse24_(nn.Conv1d(2, 2, 1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_fast_path_of_torchs_transformer_does_not_skip_it(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    model = copy.deepcopy(swap_sparse24_(nn.TransformerEncoder(layer, 2))).to(device).eval()
    x, padding = normal(3, 5, 32, dtype=FLOAT, device=device), torch.arange(5, device=device).expand(3, 5) > 3
    for mask in (None, padding):
        expected = model(x, src_key_padding_mask=mask)[:, :4]
        with torch.no_grad():
            torch.testing.assert_close(
                model(x, src_key_padding_mask=mask)[:, :4], expected, rtol=1e-3, atol=1e-3
            )


def test_unswapped_layers_compute_the_same_and_can_be_converted(device):
    model = copy.deepcopy(swap_sparse24_(nn.Sequential(nn.Linear(64, 64), Sparse24Linear(64, 16)))).to(
        device, HALF
    )
    expected = model(x := normal(8, 64, device=device))
    assert {type(layer) for layer in unswap_sparse24_(model)} == {nn.Linear}
    assert vars(model[0]).keys() == vars(nn.Linear(1, 1)).keys()
    assert not any(layer._forward_pre_hooks for layer in model)
    assert_near(model(x), expected)
    assert_near(sparsify_(model, SemiSparseWeightConfig())(x), expected)


def test_it_compiles_as_one_graph(device):
    layer = Sparse24Linear(64, 32, device=device)

    def block(x):
        return layer(functional.dropout(sparsify24(x).relu().square(), 0.5, training=False))

    assert_compiles(block, [normal(2, 4, 64, dtype=FLOAT, device=device).requires_grad_()], same=assert_near)


def masked(x):
    return x.where(reference.mask(x.reshape(-1, x.shape[-1])).view(x.shape), 0)


ACTIVATIONS = {
    "squared relu": lambda s: functional.relu(s).square(),
    "power": lambda s: s**3,
    "dropout": lambda s: nn.Dropout(0.3)(functional.gelu(s)),
    "gate": lambda s: functional.silu(s) * torch.linspace(1, 2, 72, dtype=s.dtype, device=s.device),
    "view": lambda s: s.reshape(-1, 72).view(s.shape).clone(),
}


@each_dtype
@pytest.mark.parametrize("leading", [(), (8,), (3, 2, 5)], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_an_activation_of_any_rank_stays_sparse_and_has_its_twins_gradients(
    activation, leading, dtype, device
):
    sizes = (*leading, 16), (72, 16), (24, 72)
    leaves = [
        normal(*size, dtype=dtype, device=device, seed=n).div(3).requires_grad_()
        for n, size in enumerate(sizes)
    ]
    outcomes = []
    for sparsify in (sparsify24, masked):
        torch.manual_seed(0)
        active = activation(sparsify(functional.linear(*leaves[:2])))
        assert (isinstance(active, Sparse24Tensor), active.shape) == (sparsify is sparsify24, (*leading, 72))
        y = functional.linear(active, leaves[2]) + active @ leaves[2].t()
        outcomes.append([y, *torch.autograd.grad(y, leaves, torch.ones_like(y))])
    for got, want in zip(*outcomes, strict=True):
        assert_near(got, want)


def test_what_would_lose_the_pattern_is_refused_and_like_takes_any_rank(device):
    sparse = sparsify24(x := normal(2, 4, 16, device=device))
    assert torch.equal(sparsify24_like(2 * x, sparse).to_dense(), 2 * masked(x))
    for call in (
        lambda: sparse.view(2, 64),
        lambda: sparse.transpose(0, 1),
        lambda: sparse**0,
        lambda: sparse**-1,
    ):
        with pytest.raises(NotImplementedError, match="to_dense"):
            call()


STRAIGHT = {
    "ste": (lambda x: sparsify24(x, gradient="ste"), 1, 1),
    "scaled": (lambda x: sparsify24_ste(x, bw_mul0=0.5, bw_mul1=2), 0.5, 2),
    "like": (lambda x: sparsify24_like(x, sparsify24(x.detach()), "ste"), 1, 1),
}


@each_dtype
@pytest.mark.parametrize("how", STRAIGHT.values(), ids=STRAIGHT)
@pytest.mark.parametrize(
    "activation",
    [
        functional.gelu,
        functional.silu,
        functional.relu,
        lambda s: functional.gelu(2 * s.t()).t() * 3,
        lambda s: functional.silu(s) * s,
    ],
    ids=["gelu", "silu", "relu", "chain", "gated"],
)
def test_a_straight_through_gradient_reaches_pruned_elements_through_an_activation(
    activation, how, dtype, device
):
    (sparsify, if_pruned, if_kept), x = how, normal(8, 64, dtype=dtype, device=device).requires_grad_()
    weight, twin = normal(16, 64, dtype=dtype, device=device, seed=1), masked(x).detach().requires_grad_()
    for active in (activation(sparsify(x)), activation(twin)):
        functional.linear(active, weight).sum().backward()
    assert_near(x.grad, twin.grad * torch.where(twin != 0, if_kept, if_pruned))


def test_a_fused_gelu_is_straight_through_too(place):
    x = normal(8, 64, device=place).requires_grad_()
    sparsify24(x, gradient="ste", gelu=True).to_dense().sum().backward()
    assert set(x.grad[masked(x) == 0].tolist()) == {0.5}


def test_export_says_that_it_falls_back():
    with pytest.warns(UserWarning, match="falls back to a masked dense tensor"):
        torch.export.export(Sparse24Linear(8, 8), (torch.ones(2, 8),))
