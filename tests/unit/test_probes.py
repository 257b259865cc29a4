"""Wrong kernels that the declared inputs cannot show, and right ones that probes must not refuse."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner

bench = functools.partial(runner.bench, timing={"iters": 1, "warmup": 0})
UNIT = {"range": [0, 1]}


def judged(right, other, inputs, device, dtype="float", **keys):
    rows = bench({"right": right, "other": other}, inputs=inputs, device=device, dtype=dtype, **keys).rows
    assert rows["status"][0] == "ok", rows["reason"][0]
    return rows.iloc[1]


def row_sum(x):
    return x.sum(-1)


WRONG = {
    "positive": (torch.abs, torch.clone, lambda case: torch.rand(99).to(case.device, case.dtype)),
    "small": (torch.clone, lambda x: x.clamp(-9, 9), [{"size": [99]}]),
    "overflow": (lambda x: x.logsumexp(0), lambda x: x.float().exp().sum().log().to(x), [{"size": [9]}]),
    "last_of_a_long_sum": (torch.sum, lambda x: x[:-1].sum(), [{"size": [2_000_003]}]),
    "last_row_of_a_mean": (torch.mean, lambda x: x[:-1].mean(), [{"size": [9999, 9], **UNIT}]),
    "last_of_a_loss": (
        functional.l1_loss,
        lambda a, b: functional.l1_loss(a[:-1], b[:-1]),
        [{"size": [500_000]}] * 2,
    ),
    "maximum_from_zero": (lambda x: x.amax(-1), lambda x: x.amax(-1).relu(), [{"size": [8, 2000]}]),
    "tail_of_a_maximum": (torch.amax, lambda x: x[:-3].amax(), [{"size": [99_999]}]),
    "half_the_rows": (
        functional.mse_loss,
        lambda a, b: functional.mse_loss(a[:256], b[:256]),
        [{"size": [512, 512]}] * 2,
    ),
    "a_hundredth": (
        row_sum,
        lambda x: row_sum(x) - row_sum(x[:, 50::100]),
        [{"size": [64, 4000], "range": [1, 2]}],
    ),
    "zeros_for_a_minimum": (lambda x: x.amin(-1), lambda x: x[:, 0] * 0, [{"size": [128, 4000], **UNIT}]),
    "attention_without_scores": (
        functional.scaled_dot_product_attention,
        lambda q, k, v: v.mean(-2, True).expand_as(v),
        [{"size": [2, 256, 64], **UNIT}] * 3,
    ),
    "ignores_zeros": (
        torch.add,
        lambda x, _: x.clone(),
        [{"size": [9]}, {"size": [9], "distribution": "zeros"}],
    ),
    "ignores_a_one": (
        torch.mul,
        lambda x, _: x.clone(),
        [{"size": [9]}, {"size": [], "distribution": "ones"}],
    ),
    "two_percent_high": (torch.sigmoid, lambda x: x.sigmoid() * 1.02, [{"size": [999]}]),
    "a_scalar_two_percent_low": (torch.norm, lambda x: x.norm() * 0.98, [{"size": [999]}]),
}


@pytest.mark.parametrize("dtype", ["float", "half", "bfloat16"])
@pytest.mark.parametrize("fault", WRONG)
def test_wrong_code_is_caught(device, dtype, fault):
    assert judged(*WRONG[fault], device, dtype)["status"] == "wrong"


def test_a_modules_constant_parameters_and_statistics_get_noise(device):
    x, norm = torch.randn(8, 4, device=device), nn.BatchNorm1d(4, device=device).eval()
    impls = {
        "right": lambda module, x: module(x),
        "no_weight": lambda m, x: functional.batch_norm(x, m.running_mean, m.running_var, None, m.bias),
        "no_mean": lambda m, x: functional.batch_norm(x, 0 * m.running_mean, m.running_var, m.weight, m.bias),
    }
    assert list(bench(impls, args=(norm, x)).rows["status"]) == ["ok", "wrong", "wrong"]


@pytest.mark.parametrize(
    ("on_the_input", "on_the_op"),
    [({}, {"fixed": [0]}), ({}, {"probes": False}), ({"fixed": True}, {}), (UNIT, {})],
)
def test_a_failure_names_the_probe_and_how_to_exempt_an_input(on_the_input, on_the_op):
    entry = {"size": [99], "distribution": "uniform"}
    reason = judged(torch.abs, torch.clone, [entry], "cpu")["reason"]
    assert [word for word in ("probe `uneven`", "`fixed`", "`probes: false`") if word not in reason] == []
    assert judged(torch.abs, torch.clone, [entry | on_the_input], "cpu", **on_the_op)["status"] == "ok"


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, -1), (-1, 100), (0.1, 0.3)])
def test_every_check_stays_inside_a_declared_range(device, dtype, low, high):
    seen = []
    impl = {"a": lambda x: seen.append(x.double()) or -x}
    bench(
        impl,
        inputs=[{"size": [50, 50], "range": [low, high]}],
        reference=torch.neg,
        device=device,
        dtype=dtype,
    )
    assert len({float(x.sum()) for x in seen}) > 6
    assert low <= min(x.min() for x in seen) < max(x.max() for x in seen) < high


@pytest.mark.parametrize(
    ("make", "holds"),
    [
        (lambda: torch.rand(3, 20).sort().values, lambda x: (x.diff() >= 0).all()),
        (lambda: torch.rand(9, 9).tril(), lambda x: not x.triu(1).any()),
        (lambda: (x := torch.rand(9, 9)) + x.T, lambda x: x.equal(x.T)),
        (
            lambda: torch.randn(4, 9).softmax(-1),
            lambda x: (x.sum(-1) - 1).abs().max() < 0.05 and x.min() >= 0,
        ),
        (lambda: torch.randn(9).index_fill(0, torch.tensor(3), -torch.inf), lambda x: x[3] == -torch.inf),
        (lambda: torch.tensor([1.0, -1, -1, 1]), lambda x: (x.abs() == 1).all()),
        (lambda: torch.arange(9), lambda x: x.equal(torch.arange(9))),
    ],
    ids=["sorted", "triangular", "symmetric", "normalised", "masked", "labels", "indices"],
)
def test_plain_structure_is_kept(make, holds):
    held = []
    bench(
        {"a": lambda x: held.append(bool(holds(x))) or -x}, inputs=lambda case: make(), reference=torch.neg
    ).assert_ok()
    assert set(held) == {True}


def test_a_reference_that_needs_positive_values_still_gets_large_ones(device):
    def inputs(case):
        return torch.rand(99, device=case.device)

    assert "`uneven`" in judged(torch.log, lambda x: x.clamp(max=1).log(), inputs, device)["reason"]


def test_a_reference_that_asserts_its_domain_loses_the_probes_and_no_row(device):
    loss = functional.binary_cross_entropy
    bench({"a": loss}, args=(torch.rand(99, device=device), torch.rand(99, device=device))).assert_ok()


def test_a_probe_on_which_the_reference_overflows_is_dropped(device):
    def squares(x):
        return x.square().square().sqrt()

    assert judged(squares, lambda x: squares(x), [{"size": [999]}], device, "half")["status"] == "ok"


def test_a_tolerance_or_a_check_that_suits_the_declared_inputs_refuses_no_probe():
    def near(got, want, args):
        return (got - want).abs().max() < 1e-4

    for keys in ({"atol": 1e-4, "rtol": 0}, {"check": near}):
        assert (
            judged(torch.mm, lambda a, b: (b.T @ a.T).T, [{"size": [64, 64]}] * 2, "cpu", **keys)["status"]
            == "ok"
        )


def test_only_the_declared_inputs_are_timed():
    seen, x = [], torch.rand(9)

    def setup(case, x):
        kept = x.clone()
        return lambda: seen.append(kept) or -kept

    bench({"a": {"setup": setup}}, args=x, reference=torch.neg, timing={"iters": 50}).assert_ok()
    assert sum(one.equal(x) for one in seen) > 50 > 2 * sum(not one.equal(x) for one in seen)


def test_a_result_that_does_not_depend_on_the_inputs_is_noted():
    assert (
        "does not depend on its inputs"
        in judged(torch.zeros_like, torch.zeros_like, [{"size": [9]}], "cpu")["notes"]
    )
    assert "depend" not in judged(torch.sign, torch.sign, [{"size": [9]}], "cpu")["notes"]


def test_narrow_floats_are_drawn_in_float32(device):
    def few_zeros(x):
        assert (x == 0).sum() < 5
        return -x

    bench(
        {"a": few_zeros}, inputs=[{"size": [100_000], **UNIT}], dtype="bfloat16", device=device, probes=False
    ).assert_ok()


@pytest.mark.parametrize("name", ["float8_e4m3fn", "e5m2"])
def test_inputs_and_outputs_may_be_fp8(device, name):
    inputs = [{"size": [64, 64], "dtype": name, "std": 300}]
    impls = {"a": lambda x: x.float().mul(0.5).to(x.dtype), "b": lambda x: x.float().mul(0.3).to(x.dtype)}
    rows = bench(impls, inputs=inputs, device=device).rows
    assert list(rows["status"]) == ["ok", "wrong"], list(rows["reason"])
