import functools
import os
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn import functional

from ops.depthwise import depthwise_conv2d, reference
from tests.kernels.depthwise.support import (
    BFLOAT,
    FLOAT,
    HALF,
    LAYOUTS,
    arguments,
    assert_only_rounded,
    geometry,
)
from tests.kernels.embeddings.support import assert_same, normal

TENSORS = ["x", "weight", "scale", "shift"]


def gradients(function, named, wanted, twice=False):
    leaves = {name: named[name].detach().requires_grad_() for name in wanted}
    result = function(**named | leaves).float()
    upstream = normal(*result.shape, dtype=result.dtype, device=result.device)
    found = torch.autograd.grad(result, leaves.values(), upstream, create_graph=twice)
    if twice:
        return torch.autograd.grad(sum(one.square().sum() for one in found), leaves.values())
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("taps", "multiplier", "placement"),
    [
        ((3, 3), 1, {}),
        ((3, 2), 2, {"stride": (5, 3), "padding": "TF_SAME"}),
        ((2, 3), 3, {"stride": 2, "dilation": 2, "padding": (5, 0, 1, 2)}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("wanted", "dropped"),
    [(TENSORS, []), (["x"], ["scale", "shift", "relu"]), (["weight", "shift"], ["scale"]), (["scale"], [])],
    ids=str,
)
def test_gradients_are_the_references(layout, taps, multiplier, placement, wanted, dropped, device):
    named = arguments(layout, taps=taps, multiplier=multiplier, device=device) | placement
    named = {name: value for name, value in named.items() if name not in dropped}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got, want = (gradients(one, named, wanted) for one in (depthwise_conv2d, reference.depthwise_conv2d))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize(
    ("form", "taps", "multiplier", "stride"),
    [("NCHW", 3, 1, 2), ("NHWC", 3, 1, 1), ("channels_last", 5, 1, 1), ("channels_last", 3, 2, 2)],
)
def test_autocast_gives_the_casts_result_and_gradients_that_are_rounded_no_more(
    form, taps, multiplier, stride, dtype, place
):
    named = arguments(
        form.replace("channels_last", "NCHW"), (2, 6, 9, 7), (taps, taps), multiplier, device=place
    )
    named |= {"scale": None, "stride": stride}
    if form == "channels_last":
        named["x"] = named["x"].contiguous(memory_format=torch.channels_last)
    wanted = ["x", "weight", "shift"]
    cast = named | {name: named[name].to(dtype) for name in wanted}
    under_autocast = torch.autocast(named["x"].device.type, dtype)(depthwise_conv2d)
    assert_same(under_autocast(**named), depthwise_conv2d(**cast))
    for twice in (False, True):
        got, want = (
            gradients(under_autocast, named, wanted, twice),
            gradients(depthwise_conv2d, cast, wanted, twice),
        )
        for ours, rounded in zip(got, want, strict=True):
            assert ours.dtype == FLOAT
            slack = 2 * torch.finfo(dtype).eps * float(rounded.abs().max()) * (twice or multiplier > 1)
            torch.testing.assert_close(ours.to(dtype), rounded, rtol=0, atol=slack)


def test_under_autocast_a_weight_may_change_before_the_backward_pass_and_no_float_input_is_saved(device):
    x, weight = (
        normal(*size, dtype=FLOAT, device=device).requires_grad_() for size in ((2, 6, 9, 7), (6, 1, 3, 3))
    )
    saved = []
    with torch.autocast(device.type, BFLOAT):
        [want] = torch.autograd.grad(depthwise_conv2d(x, weight).sum(), x)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: saved.append(one.dtype) or one, lambda one: one
        ):
            y = depthwise_conv2d(x, weight)
    weight.detach().zero_()
    assert saved == [BFLOAT, BFLOAT]
    assert_same(torch.autograd.grad(y.sum(), x)[0], want)


def assert_both_passes_only_round(named):
    """Each gradient, against float64: its own rounding, and float32's of the terms that it adds."""
    named = named | {"relu": False}
    dtype, wanted = named["x"].dtype, [name for name in TENSORS if name in named]

    def run(function, change, upstream=None):
        leaves = {name: change(named[name]).detach().requires_grad_() for name in wanted}
        result = function(**named | leaves)
        if upstream is None:
            upstream = normal(*result.shape, dtype=dtype, device=result.device, seed=7)
        return result.detach(), upstream, torch.autograd.grad(result, leaves.values(), change(upstream))

    result, upstream, got = run(depthwise_conv2d, lambda one: one)
    assert_only_rounded(result, named)
    *_, want = run(reference.depthwise_conv2d, lambda one: one.cpu().double(), upstream)
    *_, terms = run(reference.depthwise_conv2d, lambda one: one.cpu().double().abs(), upstream)
    eps, is_multiplied = torch.finfo(dtype).eps, geometry(named).multiplier > 1
    for name, found, right, size in zip(wanted, got, want, terms, strict=True):
        # With a multiplier, each filter's part of the input's gradient is rounded.
        allowed = (5e-7 + eps / 2 * (is_multiplied and name == "x")) * size + eps / 2 * right.abs() + 1e-7
        assert found.dtype == dtype
        assert ((found.cpu() - right).abs() <= allowed).all(), name


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=int(os.environ.get("OPSWEEP_GEOMETRIES", "3")))
@given(seed=st.integers(0, 2**31))
def test_both_passes_match_float64_over_random_geometries(layout, place, seed):
    """Each geometry compiles three kernels, so CI draws few."""
    draw = random.Random(f"{seed} {layout}")
    taps, stride, dilation = ((draw.randint(1, most), draw.randint(1, most)) for most in (4, 3, 3))
    size = draw.randint(1, 3), draw.choice([1, 3, 8, 19, 34]), draw.randint(10, 19), draw.randint(10, 24)
    padding = draw.choice(["SAME", "TF_SAME", "VALID", tuple(draw.randint(0, 7) for _ in range(4))])
    dtype, multiplier = draw.choice([HALF, BFLOAT, FLOAT]), draw.choice([1, 1, 2, 3])
    named = arguments(layout, size, taps, multiplier, dtype, place, seed)
    assert_both_passes_only_round(named | {"stride": stride, "dilation": dilation, "padding": padding})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("size", "taps", "placement"),
    [
        ((2, 18, 14, 16), (3, 3), {"stride": 2}),
        ((2, 16, 7, 7), (7, 7), {}),
        ((1, 2, 9, 24), (31, 31), {}),
        ((2, 17, 9, 8), (8, 7), {"dilation": (2, 1), "stride": (1, 2)}),
    ],
    ids=str,
)
def test_common_and_large_filters_match_float64(layout, size, taps, placement, place):
    named = arguments(layout, size, taps, dtype=HALF, device=place) | {"padding": "SAME"} | placement
    assert_both_passes_only_round(named)


@pytest.mark.parametrize(
    ("layout", "size"),
    [("NCHW", (2, 17, 45, 301)), ("NCHW", (3, 9, 2, 3)), ("NHWC", (2, 261, 5, 8))],
    ids=str,
)
def test_the_cpus_regions_and_runs_of_channels_join_up(layout, size):
    assert_both_passes_only_round(arguments(layout, size, (2, 3)) | {"padding": "SAME"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_have_the_same_bits_from_run_to_run(layout, device):
    scaled = arguments(layout, (9, 32, 56, 56), device=device)
    for named, wanted in ((scaled, TENSORS), (scaled | {"scale": None}, TENSORS[:2])):
        first, *others = (gradients(depthwise_conv2d, named, wanted) for _ in range(4))
        assert_same(others, [first] * 3)


def test_the_backward_pass_is_three_kernels_of_ours(launched):
    gradients(depthwise_conv2d, arguments("NCHW"), TENSORS)
    assert ["weight" in name or "totals" in name for name in launched] == [False, False, True, True]


@pytest.mark.parametrize(
    ("layout", "size", "dtype"),
    [
        ("NCHW", (3, 5, 7, 24), HALF),
        ("NCHW", (2, 3, 5, 12), FLOAT),
        ("NHWC", (3, 12, 7, 9), BFLOAT),
        ("NHWC", (2, 3, 4, 1), FLOAT),
    ],
    ids=str,
)
def test_an_unscaled_3x3_filter_has_one_kernel_for_both_gradients(layout, size, dtype, place):
    named = arguments(layout, size, dtype=dtype, device=place) | {"padding": "SAME"}
    del named["scale"]
    assert_both_passes_only_round(named)
    assert_same(
        gradients(depthwise_conv2d, named, ["x", "weight"])[0], gradients(depthwise_conv2d, named, ["x"])[0]
    )


@pytest.mark.parametrize(("width", "kernels"), [(12, 3), (14, 4)])
def test_only_rows_of_whole_pieces_are_fused_in_nchw(width, kernels, launched):
    gradients(depthwise_conv2d, arguments("NCHW", (2, 3, 5, width)) | {"scale": None}, TENSORS[:2])
    assert len(launched) == kernels


def test_a_channels_last_layer_has_one_kernel_for_both_gradients(launched):
    x, weight = (
        normal(2, 6, 5, 7, dtype=FLOAT).to(memory_format=torch.channels_last),
        normal(6, 1, 3, 3, dtype=FLOAT),
    )
    got, want = (
        gradients(one, {"x": x, "weight": weight}, TENSORS[:2])
        for one in (depthwise_conv2d, reference.depthwise_conv2d)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert (len(launched), got[0].stride()) == (3, x.stride())


def test_an_activation_that_is_not_fused_has_its_gradient():
    named = arguments("NCHW") | {"relu": False}
    got = gradients(functools.partial(depthwise_conv2d, activation="silu"), named, TENSORS)
    want = gradients(lambda **given: functional.silu(reference.depthwise_conv2d(**given)), named, TENSORS)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_have_gradients(layout):
    named = arguments(layout)
    got, want = (
        gradients(one, named, TENSORS[:3], twice=True)
        for one in (depthwise_conv2d, reference.depthwise_conv2d)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-2)


def test_an_empty_batch_gives_zero_gradients():
    found = gradients(depthwise_conv2d, arguments("NCHW", (0, 8, 9, 16)), TENSORS)
    assert [one.shape[0] for one in found] == [0, 8, 8, 8]
    assert not any(one.any() for one in found)


def test_parameters_record_nothing_under_no_grad():
    named = arguments("NCHW")
    named["weight"] = torch.nn.Parameter(named["weight"])
    with torch.no_grad():
        assert not depthwise_conv2d(**named).requires_grad
    assert depthwise_conv2d(**named).requires_grad


def test_a_forward_derivative_is_refused_not_dropped():
    named = arguments("NCHW")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        depthwise_conv2d(**named | {"x": forward_ad.make_dual(named["x"], named["x"])})
