import copy
import weakref

import pytest
import torch
from torch import nn

from ops import sparsity
from ops.sparsity import SparseWeight, sparsify_, summary
from ops.sparsity.linear.calibration import part, streams
from tests.kernels.embeddings.support import assert_same
from tests.kernels.sparsity.linear.support import CONFIGS, each_kind

pytestmark = pytest.mark.filterwarnings("ignore:this model is float32")
PRUNING = CONFIGS | {"block": sparsity.BlockSparseWeightConfig(16, sparsity=0.5)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(48), nn.Dropout(0.5)
        self.up, self.down = nn.Linear(48, 70), nn.Linear(70, 48)

    def forward(self, x):
        x += self.down(self.drop(self.up(self.norm(x)).relu()))
        return x


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x, scale=1):
        x = x * scale
        for block in self.blocks:
            x = block(x)
        return x


def batches(count=4, device="cpu", dtype=torch.float32, seed=1):
    """Their features are correlated, as a real model's are."""
    mixing = torch.randn(8, 48, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    made = (torch.randn(128, 8, generator=random) @ mixing for _ in range(count))
    return [(one + 0.1 * torch.randn(128, 48, generator=random)).to(device, dtype) for one in made]


@torch.no_grad()
def distance(sparse, dense, **placement):
    [x] = batches(1, seed=2, **placement)
    return float((sparse.eval()(x) - dense.eval()(x)).float().norm())


@each_kind
def test_calibration_beats_magnitude_and_fitting_beats_that(kind, device):
    placement = {"device": device, "dtype": torch.bfloat16}
    dense, errors = Stack().to(**placement), []
    plain = copy.deepcopy(dense)
    if kind == "semi":
        sparsity.apply_fake_sparsity(plain)
    for epochs in (0, 8):
        sparse = sparsify_(
            copy.deepcopy(dense), PRUNING[kind], calibration=batches(**placement), epochs=epochs
        )
        assert {layer.weight.kind for layer in sparse.modules() if isinstance(layer, nn.Linear)} == {kind}
        errors.append(distance(sparse, dense, **placement))
    assert errors[1] < errors[0] < 0.8 * distance(sparsify_(plain, PRUNING[kind]), dense, **placement)


def test_a_batch_may_be_a_tensor_a_tuple_or_a_dict_and_nothing_else_changes(capsys):
    given, results, random = batches(), [], torch.get_rng_state
    for form in (lambda x: x, lambda x: (x, 1), lambda x: {"x": x, "scale": 1}):
        model, before = Stack(), random()
        results.append(
            sparsify_(model, CONFIGS["int4"], calibration=map(form, given), epochs=1).eval()(given[0])
        )
        assert torch.equal(random(), before)
    assert_same(results[1:], results[:2])
    assert_same(given, batches())
    assert "6/6" in capsys.readouterr().err
    model = sparsify_(Stack(), CONFIGS["semi"], calibration=given, epochs=1)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert all(one.grad is None for one in model.parameters())


def test_a_layers_error_is_that_of_its_products():
    layer, given = Stack().blocks[0].up, batches()
    weight, x = layer.weight.detach().clone(), torch.cat(given)
    [line] = summary(sparsify_(layer, CONFIGS["semi"], calibration=given, epochs=0)).layers
    moved = x @ (layer.weight.to_dense() - weight).t()
    assert line.error == pytest.approx(float(moved.norm() / (x @ weight.t()).norm()), rel=0.01)


def test_under_a_budget_the_most_sensitive_layers_stay_dense():
    errors = [one.error for one in summary(sparsify_(Stack(), CONFIGS["int4"], calibration=batches())).layers]
    budget = (min(errors) + max(errors)) / 2
    lines = summary(sparsify_(Stack(), CONFIGS["int4"], calibration=batches(), max_error=budget)).layers
    assert {(one.error > budget, one.form == "dense", "max_error" in one.note) for one in lines} == {
        (True, True, True),
        (False, False, False),
    }


def test_a_layer_that_no_batch_calls_stays_dense_and_says_so():
    (model := Stack()).spare = nn.Linear(8, 8)
    with pytest.warns(UserWarning, match="no batch called the layer 'spare'"):
        line = summary(sparsify_(model, CONFIGS["semi"], calibration=batches(), epochs=0)).layers[-1]
    assert (line.name, line.form, line.note) == ("spare", "dense", "no batch called it")


def test_padding_empty_batches_and_the_callers_modes_change_nothing():
    class Masked(Stack):
        def forward(self, x, attention_mask=None):
            return super().forward(x)

    def weights(given):
        return (
            sparsify_(Masked(2), CONFIGS["semi"], calibration=given, epochs=2).blocks[1].up.weight.to_dense()
        )

    want, mask = weights(given := [one[None] for one in batches(2)]), torch.arange(200)[None] < 128
    padded = [(nn.functional.pad(one, (0, 0, 0, 72), value=9), mask) for one in given]
    assert (weights(padded) - want).norm() < 0.01 * want.norm()
    assert_same(weights([given[0][:0], *given]), want)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_same(weights(given), want)


def test_one_block_is_held_at_a_time_even_if_only_one_is_chosen(monkeypatch):
    model, held, counts = Stack(6), weakref.WeakSet(), []
    assert streams.parts_of(model, {model.blocks[2].up}) == [model.blocks[2]]
    hessians = part.Part.hessians
    monkeypatch.setattr(
        part.Part, "hessians", lambda self: held.add(self) or counts.append(len(held)) or hessians(self)
    )
    sparsify_(model, CONFIGS["semi"], calibration=batches(), epochs=1)
    assert (len(counts), max(counts)) == (6, 1)


def test_torchs_own_encoder_is_calibrated_through_its_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(48, 4, 64, batch_first=True), 2).eval()
    with torch.inference_mode():
        sparsify_(model, CONFIGS["semi"], calibration=[one[None] for one in batches()], epochs=1)
    assert [one.error is not None for one in summary(model).layers] == [False, True, True] * 2


@pytest.mark.parametrize(
    ("keys", "error", "words"),
    [
        ({"calibration": batches()[0]}, TypeError, r"write \[batch\]"),
        ({"calibration": []}, ValueError, "no batches"),
        ({"calibration": [(torch.ones(2, 48), 1, 0)]}, TypeError, "no labels"),
        ({"calibration": ["some text"]}, TypeError, "not a str"),
        ({"calibration": [*batches(), torch.ones(2, 5)]}, RuntimeError, "normalized_shape"),
        ({"calibration": [torch.full((2, 48), torch.nan)]}, ValueError, "blocks.0.up.* NaN"),
        ({"calibration": batches(), "epochs": -1}, ValueError, "epochs"),
        ({"max_error": 0.1}, ValueError, "max_error needs calibration"),
        ({"calibration": batches(), "config": CONFIGS["block"]}, ValueError, "sparsity=0.5"),
    ],
)
def test_a_mistake_is_named_and_the_model_stays_as_it_was(keys, error, words):
    model = Stack()
    with pytest.raises(error, match=words):
        sparsify_(model, **{"config": CONFIGS["int8"]} | keys)
    assert_same(model.state_dict(), Stack().state_dict())
    assert not any("forward" in vars(module) for module in model.modules())


def test_an_interrupt_in_the_last_block_loses_nothing():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = Stack()
    model.blocks[-1].norm.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        sparsify_(model, CONFIGS["int4"], calibration=batches(), epochs=1)
    assert not any(isinstance(one, SparseWeight) for one in model.parameters())
    assert_same(model.state_dict(), Stack().state_dict())
