from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from ops.sparsity import mlp, mlp_bench, reference
from tests.kernels.embeddings.support import normal
from tests.kernels.sparsity.support import BFLOAT, HALF


def case(dtype, device, rows=64):
    shape = {"rows": rows, "in_features": 64, "hidden": 128, "out_features": 32, "bias": True}
    return SimpleNamespace(variant="fwbw", shape=shape, dtype=dtype, device=device, seed=0)


def masked_dense(x, first, second, upstream):
    return mlp.dense(
        x,
        *(mlp.Layer(reference.sparsify(one.weight, mlp.BY_MAGNITUDE), one.bias) for one in (first, second)),
        None,
    )


def test_w24_follows_the_loss_curve_of_its_masked_dense_twin(device):
    def losses(model):
        x, *layers, _ = mlp_bench.inputs(case(HALF, device))
        target = x.detach() @ normal(64, 32, device=device) / 8
        masters = [[one.detach().float().requires_grad_() for one in layer] for layer in layers]
        optimiser = torch.optim.SGD([one for layer in masters for one in layer], lr=1, momentum=0.8)
        for _ in range(40):
            y = model(x, *(mlp.Layer(weight.half(), bias.half()) for weight, bias in masters), None)["y"]
            loss = functional.mse_loss(y.float(), target.float())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    got, want = (list(losses(model)) for model in (mlp.w24, masked_dense))
    assert got == pytest.approx(want, rel=0.05)
    assert got[-1] < got[0] / 4


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_the_check_allows_flipped_near_ties_and_nothing_else(dtype):
    args = mlp_bench.inputs(case(dtype, torch.device("cpu"), rows=512))
    want = mlp_bench.expected_act24(*args)

    def verdict(kept):
        got = mlp_bench.expected(*args, prune="activations", kept=kept)
        return mlp_bench.check({name: one.to(dtype) for name, one in got.items()}, want, args)

    hidden = functional.linear(*(one.float() for one in (args[0], *args[1])))
    rounded_otherwise = reference.mask(
        hidden * (1 + torch.finfo(dtype).eps * normal(*hidden.shape).sign() / 2)
    )
    assert not torch.equal(rounded_otherwise, want["kept"])
    assert "max_error" in verdict(rounded_otherwise)
    for wrong in (reference.mask(hidden.abs()), torch.ones_like(want["kept"])):
        assert "more than near-ties explain" in verdict(wrong)

    got = mlp.act24(*args)
    assert "max_error" in mlp_bench.check(got, want, args)
    got["the gradient of w1"][3, 5] += 1
    assert "the gradient of w1 is off" in mlp_bench.check(got, want, args)
    assert "y is off" in mlp_bench.check(mlp.dense(*args), mlp_bench.expected_w24(*args), args)


def test_the_check_refuses_a_tile_that_is_dropped_for_having_a_near_tie():
    args = mlp_bench.inputs(case(BFLOAT, torch.device("cpu")))
    want = mlp_bench.expected_act24(*args)
    hidden, kept = functional.linear(*(one.float() for one in (args[0], *args[1]))), want["kept"].clone()
    row, group = divmod(int((hidden[:, ::4] / hidden[:, 1::4] - 1).abs().argmin()), 32)
    kept[row & -4 : (row & -4) + 4, 4 * group : 4 * group + 4] = False
    got = mlp_bench.expected(*args, prune="activations", kept=kept)
    assert "1 tiles" in mlp_bench.check({name: one.to(BFLOAT) for name, one in got.items()}, want, args)


def test_the_check_refuses_a_small_error_everywhere_and_a_pass_that_records_nothing():
    args = *mlp_bench.inputs(case(BFLOAT, torch.device("cpu")))[:3], None
    y, want = mlp.dense(*args)["y"], mlp_bench.expected(*args)
    assert "in norm" in mlp_bench.check({"y": y + 0.012 * y.abs().max()}, want, args)
    assert "did not record" in mlp_bench.check({"y": y.detach()}, want, args)
