"""What real models and their owners do to a converted layer."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx

from ops import sparsity
from ops.backend.runtime import cusparselt
from ops.sparsity import product
from ops.sparsity.linear import formats
from tests.kernels.embeddings.support import assert_same, normal
from tests.kernels.sparsity.linear.support import CONFIGS, converted, each_kind, model, twin_of
from tests.kernels.sparsity.support import FLOAT, HALF, assert_near
from tests.kernels.sparsity.test_products import stand_in_plan


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_kind
def test_a_state_with_a_part_of_the_wrong_size_is_refused(kind):
    state = converted(model(), kind).state_dict()
    weight = state["0.weight"]
    name = weight.__tensor_flatten__()[0][0]
    setattr(weight, name, getattr(weight, name)[..., :8].clone())
    with pytest.raises(ValueError, match=f"damaged: its {name} must be"):
        through_a_file(state)
    with pytest.raises(RuntimeError, match="damaged"):
        converted(model(), kind).load_state_dict(state)


@pytest.mark.parametrize("part", ["starts", "columns"])
@pytest.mark.parametrize("index", [-1, 1 << 40])
def test_a_block_out_of_range_is_never_read(part, index, device):
    sparse, state = (converted(model(device=device), "block") for _ in range(2))
    getattr((state := state.state_dict())["0.weight"], part)[1] = index
    for assign in (False, True):
        with pytest.raises(RuntimeError, match="out of range"):
            sparse.load_state_dict(state, assign=assign)
    sparse[0].weight = nn.Parameter(through_a_file(state)["0.weight"], requires_grad=False)
    for use in (lambda: sparse(normal(5, 70, device=device)), sparse.bfloat16):
        with pytest.raises(ValueError, match="out of range"):
            use()


@pytest.mark.parametrize("part", ["starts", "columns"])
@pytest.mark.parametrize("index", [-1, 1 << 40])
def test_the_cpu_kernel_refuses_a_block_out_of_range_that_came_from_no_file(part, index):
    sparse = converted(model(), "block")
    getattr(sparse[0].weight, part)[1] = index
    with pytest.raises(ValueError, match="out of range"):
        sparse(normal(5, 70))


@pytest.mark.parametrize(("kind", "part"), [("semi", "compressed"), ("int4", "positions")])
def test_positions_that_would_fault_the_tensor_cores_do_not_load(kind, part):
    state = converted(model(), kind).state_dict()
    getattr(state["0.weight"], part)[..., -1] = 0
    with pytest.raises(RuntimeError, match="positions are out of order"):
        converted(model(), kind).load_state_dict(state)


@each_kind
def test_a_tangent_is_refused_and_never_dropped(kind):
    layer, x = converted(model(), kind)[0], normal(5, 70)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))


def test_wrapped_inputs_and_tracers_go_through_the_operator(device):
    layer, x = converted(model(device=device).requires_grad_(False), "block")[0], normal(5, 70, device=device)
    assert_same(layer(AsyncCollectiveTensor(x)), layer(x))
    assert_same(make_fx(lambda given: layer(given))(x)(-x), layer(-x))


def test_loaded_blocks_can_grow_and_shrink():
    sparse = converted(model(), "block")
    state = through_a_file(sparse.state_dict())
    sparse.load_state_dict(copy.deepcopy(state), assign=True)
    for other in (through_a_file(model().state_dict()), state):
        sparse.load_state_dict(other)
        weight = sparse[0].weight
        assert_same(weight.to_dense(), other["0.weight"].to_dense())
        assert weight.blocks.untyped_storage().nbytes() == weight.blocks.nbytes


@each_kind
def test_assigning_data_changes_the_weight(kind):
    sparse, other, x = converted(model(FLOAT), kind), converted(model(seed=1), kind), normal(5, 70)
    for mine, theirs in zip(sparse.parameters(), other.parameters(), strict=True):
        mine.data = theirs.data
    assert_same(sparse(x), other(x))
    sparse[0].weight.data = torch.zeros(128, 70, dtype=HALF)
    assert not sparse[0].weight.to_dense().any()
    assert other[0].weight.to_dense().any()


def test_a_deleted_model_is_freed_at_once():
    sparse = converted(model(), "semi")
    part = weakref.ref(sparse[0].weight.compressed)
    gc.disable()
    try:
        del sparse
        assert part() is None
    finally:
        gc.enable()


def test_a_model_can_be_shared_and_its_state_taken_in_inference_mode():
    sparse, other, x = converted(model(), "block"), converted(model(seed=1), "block"), normal(5, 70)
    assert sparse.share_memory()[0].weight.is_shared()
    with torch.inference_mode():
        sparse.to("cpu").load_state_dict(other.state_dict())
    assert_same(sparse(x), other(x))


def test_a_weight_says_that_it_stays_frozen():
    layer = converted(model(), "semi")[0]
    with pytest.warns(UserWarning, match="stays frozen"):
        layer.requires_grad_()
    with pytest.warns(UserWarning, match="stays frozen"):
        layer.weight.requires_grad = True
    assert not layer.weight.requires_grad


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_with_only_later_layers_converted_takes_a_padding_mask(device):
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    sparse = copy.deepcopy(dense.to(device).eval())
    converted(sparse.layers[1], "block")
    x = normal(2, 5, 32, dtype=FLOAT, device=device)
    padding = (torch.arange(5) >= torch.tensor([[5], [3]])).to(device)
    with torch.no_grad():
        assert_near(*(one(x, src_key_padding_mask=padding) for one in (sparse, twin_of(sparse, dense))), HALF)


def test_a_filter_can_take_attentions_output_projection(device):
    dense = nn.MultiheadAttention(32, 4, batch_first=True, device=device).eval()
    x = normal(2, 5, 32, dtype=FLOAT, device=device)
    sparse = sparsity.sparsify_(
        copy.deepcopy(dense), CONFIGS["block"], lambda module, name: isinstance(module, nn.Linear)
    )
    with torch.no_grad():
        assert_near(sparse(x, x, x)[0], dense(x, x, x)[0])


@pytest.mark.parametrize("kind", ["semi", "int8", "int4"])
@pytest.mark.parametrize("leading", [(), (0,), (2, 8), (3, 3)], ids=str)
def test_the_tensor_cores_are_asked_for_the_same_product(kind, leading, monkeypatch):
    layer, x = converted(model(), kind)[0], normal(*leading, 70)
    want = layer(x)
    monkeypatch.setattr(formats, "has_kernel", lambda *layer: False)
    monkeypatch.setattr(cusparselt, "plan", stand_in_plan)
    monkeypatch.setattr(product, "abilities", lambda device: product.Abilities(None, True, True))
    for recording in (False, True):
        with torch.set_grad_enabled(recording):
            torch.testing.assert_close(layer(x), want, rtol=0, atol=0.01)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_records_the_kernel():
    sparse, x = converted(model(), "block"), normal(5, 70)
    with torch.no_grad():
        assert_same(torch.jit.trace(sparse, x, check_trace=False)(-x), sparse(-x))
