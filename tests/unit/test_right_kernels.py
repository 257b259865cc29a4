"""Right kernels that a rigid check refuses, each beside a wrong one that must stay wrong."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from runner.worker import switches
from runner.worker.checking import closeness
from runner.worker.devices.cpu import CpuDevice

bench = functools.partial(runner.bench, timing={"iters": 3, "warmup": 1})


def statuses(*impls, **keys):
    result = bench(dict(zip("abcdef", impls, strict=False)), **keys)
    print(result)
    return list(result.rows["status"])


def test_a_modules_state_is_part_of_the_result_and_is_restored(device):
    counts = set()

    def forward(module, x):
        counts.add(int(module.num_batches_tracked))
        return module(x)

    def forgets(module, x):
        return functional.batch_norm(x, None, None, module.weight, module.bias, training=True)

    args = nn.BatchNorm1d(8, device=device), torch.randn(32, 8, device=device)
    assert statuses(forward, forgets, args=args) == ["ok", "wrong"]
    assert counts == {0} or device == "cuda"  # there, calls back to back have nothing between them


def test_a_random_op_gets_the_references_seed(device):
    x = torch.randn(64, 64, device=device)
    rows = bench(
        {"a": nn.Dropout(0.1), "b": lambda x: functional.dropout(x, 0.1), "c": torch.clone}, args=x
    ).rows
    assert list(rows["status"]) == ["ok", "ok", "wrong"]
    assert "`random: true`" in rows["reason"][2]
    assert statuses(lambda x: x + torch.randn_like(x), args=x) == ["ok"]


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
def test_an_impl_with_its_own_generator_is_judged_by_its_distribution(device, dtype):
    generator = torch.Generator(device)

    def own(share, scale, order=torch.clone):
        return lambda x: order(x) * (torch.rand(x.shape, generator=generator, device=device) >= share) * scale

    impls = own(0.2, 1.25), own(0.3, 1 / 0.7), own(0.2, 1), own(0.2, 1.25, torch.flipud), torch.clone
    found = statuses(
        nn.Dropout(0.2), *impls, args=torch.randn(128, 128), random=True, dtype=dtype, device=device
    )
    assert found == ["ok", "ok", "wrong", "wrong", "wrong", "wrong"]


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
def test_a_result_that_is_all_rounding_error_passes_with_a_note(device, dtype):
    impls = {
        "a": lambda x: (x - x.mean(1, keepdim=True)).sum(1),
        "b": lambda x: (x.flip(1) - x.sum(1, keepdim=True) / 333).sum(1),
        "c": lambda x: x.sum(1),
    }
    rows = bench(impls, args=torch.randn(99, 333), dtype=dtype, device=device).rows
    assert list(rows["status"]) == ["ok", "ok", "wrong"], list(rows["reason"])
    assert "rounding error" in rows["notes"][0]


def test_gradients_that_are_zero_in_theory_pass(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()).to(device)
    assert statuses(model, args=torch.randn(32, 16, device=device), backward=True) == ["ok"]


def quantise(x, rounding=torch.round, factor=1, by_reciprocal=False):
    scale = x.abs().amax(1, keepdim=True) / 127
    return rounding(x * (1 / scale) if by_reciprocal else x / scale).clamp(-127, 127).to(
        torch.int8
    ), scale * factor


@pytest.mark.parametrize("dtype", ["float", "half", "bfloat16"])
def test_codes_may_be_off_by_one_where_the_reference_is_unsure(device, dtype):
    others = {"by_reciprocal": True}, {"rounding": torch.floor}, {"rounding": torch.trunc}, {"factor": 10}
    impls = [functools.partial(quantise, **keys) for keys in others]
    found = statuses(quantise, *impls, args=torch.randn(512, 512), dtype=dtype, device=device)
    assert found == ["ok", "ok", "wrong", "wrong", "wrong"]


def test_codes_that_bfloat16_moves_by_two_are_not_taken_for_indices_of_ties():
    def wide(x, offset=0.5, order=torch.clone):
        codes, scale = quantise(x.float(), lambda values: (values + offset).floor())
        return order(codes), scale

    impls = functools.partial(wide, offset=0.55), functools.partial(wide, order=torch.flipud)
    x = torch.randn(1024, 256).bfloat16()
    assert statuses(wide, *impls, args=x, probes=False) == ["ok", "wrong", "wrong"]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32], ids=str)
def test_wide_unsigned_integers_are_judged(dtype):
    impls = [lambda x, more=more: (x.abs() * 9 + more).long().to(dtype) for more in (0, 0, 1)]
    assert statuses(*impls, args=torch.randn(999), probes=False) == ["ok", "ok", "wrong"]


def test_doubles_whose_sum_overflows_keep_their_tolerance():
    x = torch.rand(500, dtype=torch.double) * 1e307
    assert statuses(lambda x: x / 2, lambda x: x * 0.5, lambda x: x * 0, args=x) == ["ok", "ok", "wrong"]


def test_conjugate_and_negative_views_are_their_values():
    z = torch.randn(64, dtype=torch.cfloat)
    impls = lambda z: (2 * z).conj_physical(), lambda z: (2 * z).conj(), lambda z: 2 * z
    assert statuses(*impls, args=z) == statuses(*impls, args=z.conj()) == ["ok", "ok", "wrong"]
    impls = lambda z: -(2 * z).imag, lambda z: (2 * z).conj().imag, lambda z: (2 * z).imag
    assert statuses(*impls, args=z) == ["ok", "ok", "wrong"]
    assert statuses(torch.exp, lambda x: x.neg().exp(), args=z.conj().imag) == ["ok", "wrong"]


def test_integers_that_come_from_no_rounding_are_exact():
    impls = lambda x: (x > 0).sum(1), lambda x: (x > 0).sum(1) + (x[:, 0] > 2)
    assert statuses(*impls, args=torch.randn(999, 9)) == ["ok", "wrong"]


@pytest.mark.parametrize("atol", [[1, None], {0: 1}, {"output 0": 1}])
def test_each_output_has_its_own_tolerance(atol):
    impls = (
        quantise,
        functools.partial(quantise, rounding=torch.floor),
        functools.partial(quantise, factor=10),
    )
    assert statuses(*impls, args=torch.randn(64, 64), atol=atol) == ["ok", "ok", "wrong"]


def test_a_tolerance_for_no_output_is_named():
    rows = bench({"a": lambda x: {"codes": -x}}, args=torch.randn(4), atol={"cods": 1}).rows
    assert "no output 'cods'" in rows["reason"][0]


def test_a_setup_may_hold_an_autograd_graph(device):
    def setup(case, x, upstream):
        y = x.sin()
        return lambda: torch.autograd.grad(y, x, upstream, retain_graph=True)

    args = torch.randn(9, device=device, requires_grad=True), torch.randn(9, device=device)
    assert statuses({"setup": setup}, args=args) == ["ok"]


def test_the_backward_pass_can_be_timed_alone(device):
    calls = []

    def counted(x):
        calls.append(1)
        return x.softmax(0) + x

    impls = counted, lambda x: x.softmax(0).detach() + x
    x = torch.randn(9, device=device, requires_grad=True)
    keys = {"backward": "only", "reference": lambda x: x.softmax(0) + x, "timing": {"iters": 99}}
    assert statuses(*impls, args=x, **keys) == ["ok", "wrong"]
    assert len(calls) < 10
    assert statuses(lambda x: x + 1, args=x, backward="only") == ["ok"]


def test_a_baseline_may_serve_in_its_own_dtype():
    def only_float(x):
        return x.view(torch.int32).bitwise_and(0x7FFFFFFF).view(torch.float32)

    assert statuses(only_float, torch.abs, torch.neg, args=torch.randn(9), float64=False) == [
        "ok",
        "ok",
        "wrong",
    ]


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


@pytest.mark.parametrize("dtype", ["float", "half", "bfloat16"])
@pytest.mark.parametrize("length", [8, 70])
def test_flash_and_textbook_attention_pass_against_each_other(device, dtype, length):
    impls = attention, functional.scaled_dot_product_attention
    inputs = [{"size": [1, 2, length, 32], "requires_grad": True}] * 3
    for order in (impls, impls[::-1]):
        found = statuses(*order, inputs=inputs, backward=True, dtype=dtype, device=device, seed=[0, 1, 2])
        assert found == ["ok"] * 6


def test_ties_may_be_broken_either_way(device):
    impls = lambda x: x.argmax(-1), lambda x: 511 - x.flip(-1).argmax(-1), lambda x: x[:, :256].argmax(-1)
    found = statuses(*impls, inputs=[{"size": [256, 512]}], dtype="bfloat16", device=device, seed=range(4))
    assert found == ["ok", "ok", "wrong"] * 4


def test_a_fixed_argument_is_not_scaled_after_timing():
    args = functional.normalize(torch.randn(8, 4)), torch.randn(8, 4)
    assert statuses(lambda a, b: functional.normalize(a) * b, torch.mul, args=args, fixed=0) == ["ok", "ok"]


@pytest.mark.parametrize("backward", [False, True])
def test_a_convolution_may_use_tf32_where_the_baseline_may(device, monkeypatch, backward):
    monkeypatch.setattr(CpuDevice, "has_tf32", True)

    def with_bits(count):
        def rounded(x):
            fraction, exponent = torch.frexp(x.detach())
            return x + (torch.ldexp((fraction * 2**count).round() / 2**count, exponent) - x.detach())

        return lambda x, w: functional.conv2d(rounded(x), rounded(w))

    sizes = (4, 16, 12, 12), (16, 16, 3, 3)
    args = [torch.randn(size, device=device, requires_grad=backward) for size in sizes]
    impls = (lambda x, w: functional.conv2d(x, w)), with_bits(11), with_bits(7)
    assert statuses(*impls, args=args, backward=backward) == ["ok", "ok", "wrong"]
    with switches.changed({"cudnn.conv.fp32_precision": "ieee"}):
        assert statuses(*impls, args=args, backward=backward) == ["ok", "wrong", "wrong"]


def test_an_overflow_is_right_only_within_the_tolerance(device):
    x = torch.tensor([65504, -65504, 60000, 1], dtype=torch.half, device=device).repeat(9)
    impls = (
        lambda x: x * 1.001,
        lambda x: (x * 1.001).where(x != 60000, torch.inf),
        lambda x: (x * 1.001).where(x != 65504, -torch.inf),
    )
    found = statuses(*impls, args=x, reference=lambda x: x.double(), probes=False, fixed=[0])
    assert found == ["ok", "wrong", "wrong"]


@pytest.mark.parametrize(
    ("inputs", "output", "terms"),
    [
        ([(8, 1000)], (8,), 1000),
        ([(64, 70000), (70000, 32)], (64, 32), 70000),
        ([(64, 70000), (64, 70000)], (64,), 70000),
        ([(4, 256, 96, 96), (256, 1, 3, 3), (4, 256, 96, 96)], (256, 1, 3, 3), 4 * 96 * 96),
        ([(999, 999), (999, 999)], (999, 999), 1),
        ([(999, 999)], (999 * 999,), 1),
        ([], (5,), 0),
    ],
)
def test_the_terms_of_a_sum_are_told_from_the_shapes(inputs, output, terms):
    assert closeness.summed_terms(inputs, output) == terms
