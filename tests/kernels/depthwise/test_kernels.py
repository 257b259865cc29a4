import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ops.depthwise import depthwise_conv2d
from ops.depthwise.tiling import why_general
from tests.kernels.depthwise.support import (
    BFLOAT,
    DOUBLE,
    FLOAT,
    HALF,
    LAYOUTS,
    arguments,
    assert_right,
    geometry,
    pairs,
)
from tests.kernels.embeddings.support import assert_same

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)
SEEDS, PADS = st.integers(0, 2**31), st.integers(0, 4)
ACTIVATIONS = ["relu", "relu6", "silu", "gelu", "hardswish"]
STAGES = st.sets(st.sampled_from(["scale", "shift", "relu"]))


def without(named, dropped):
    return {name: value for name, value in named.items() if name not in dropped}


@both_layouts
@settings(max_examples=30)
@given(
    size=st.tuples(st.integers(1, 2), st.integers(1, 5), st.integers(1, 9), st.integers(1, 13)),
    taps=pairs(5),
    multiplier=st.integers(1, 3),
    stride=st.tuples(st.integers(5, 6), st.integers(1, 3)).flatmap(st.permutations),
    dilation=pairs(3),
    padding=st.sampled_from(["SAME", "TF_SAME", "VALID"]) | PADS | st.tuples(PADS, PADS, PADS, PADS),
    dropped=STAGES,
    seed=SEEDS,
)
def test_the_general_kernel_matches_the_reference(
    layout, place, size, taps, multiplier, stride, dilation, padding, dropped, seed
):
    named = without(arguments(layout, size, taps, multiplier, FLOAT, place, seed), dropped)
    named |= {"stride": stride, "dilation": dilation, "padding": padding}
    assert why_general(geometry(named))
    assert_right(named)


@both_layouts
def test_the_general_kernel_takes_long_rows_and_sums_in_float32(layout, place):
    size = (1, 2, 2, 601) if layout == "NCHW" else (1, 601, 2, 3)
    assert_right(arguments(layout, size, (2, 65), dtype=HALF, device=place))


# The sizes of each change in steps that leave it one kernel, since each takes a second to compile.
@pytest.mark.parametrize(
    ("layout", "dtype", "taps", "stride", "multiplier", "channels", "width", "tile"),
    [
        ("NCHW", HALF, 3, 1, 1, 1, 16, {}),
        ("NCHW", BFLOAT, 5, 2, 3, 1, 18, {"tile_rows": 6, "tile_cols": 3, "unroll": 2}),
        ("NCHW", FLOAT, 7, 1, 1, 1, 131, {"tile_cols": 2, "unroll": 1}),
        ("NHWC", HALF, 3, 1, 1, 8, 1, {}),
        ("NHWC", BFLOAT, 5, 2, 2, 9, 1, {"tile_rows": 6, "tile_cols": 3, "unroll": 2}),
        ("NHWC", FLOAT, 7, 1, 3, 1, 1, {"tile_cols": 2, "unroll": 1}),
    ],
    ids=str,
)
@settings(max_examples=10)
@given(
    batch=st.integers(1, 2),
    height=st.integers(1, 35),
    more=pairs(3),
    pads=st.tuples(PADS, PADS),
    dropped=STAGES,
    seed=SEEDS,
)
def test_tiles_of_odd_sizes_match_the_reference(
    layout,
    dtype,
    taps,
    stride,
    multiplier,
    channels,
    width,
    tile,
    place,
    batch,
    height,
    more,
    pads,
    dropped,
    seed,
):
    size = batch, channels + 8 * more[0], height, width + (16 if layout == "NCHW" else 3) * more[1]
    named = without(arguments(layout, size, (taps, taps), multiplier, dtype, place, seed), dropped)
    named |= {"stride": stride, "padding": (pads[0], taps // 2, pads[1], taps // 2)}
    assert not why_general(geometry(named))
    assert_right(named, **{"tile_rows": 4, "tile_cols": 8, "tile_channels": 8, "unroll": 2} | tile)


def test_the_tuned_tile_of_six_rows_stays_in_bounds(place):
    assert_right(arguments("NCHW", (2, 3, 12, 20), device=place))


@both_layouts
def test_double_is_summed_in_double(layout, place):
    assert_right(arguments(layout, (1, 8, 3, 8), dtype=DOUBLE, device=place), tile_rows=1, tile_cols=2)


@both_layouts
def test_strided_and_misaligned_tensors_work_and_are_not_changed(layout, place):
    named = arguments(layout, device=place)
    tensors, expected = (
        {name: value for name, value in named.items() if torch.is_tensor(value)},
        assert_right(named),
    )
    for view in (
        lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    ):
        views = {name: view(tensor) for name, tensor in tensors.items()}
        assert_same(depthwise_conv2d(**named | views), expected)
        assert_same(views, tensors)
    assert_right(named | {"x": named["x"][:1].expand(3, -1, -1, -1)})


@both_layouts
@pytest.mark.parametrize("taps", [(3, 3), (2, 3)], ids=str)
def test_nan_and_infinity_reach_their_own_windows_alone_and_pass_the_relu(layout, taps, place):
    named = arguments(layout, taps=taps, device=place)
    named["x"][0, 4, 4, 4], named["x"][1, 0, 0, 0], named["x"][0, -1, -1, -1] = math.nan, math.inf, -math.inf
    assert assert_right(named).isnan().sum() == math.prod(taps)


@both_layouts
@pytest.mark.parametrize("taps", [(3, 3), (2, 3), (1, 65)], ids=str)
def test_an_infinite_weight_over_the_padding_gives_nan_in_every_kernel(layout, taps, place):
    named = arguments(layout, taps=taps, device=place) | {"relu": False}
    named["weight"][0, 0, 0, 0] = math.inf
    got = assert_right(named)
    assert got[0, 0, 0, 0].isnan()
    assert got.isinf().any() == (taps != (1, 65))


@both_layouts
@pytest.mark.parametrize(
    ("activation", "dtype", "taps"),
    [*((name, FLOAT, (1, 2)) for name in ACTIVATIONS), ("gelu", DOUBLE, (1, 2)), ("silu", FLOAT, (1, 65))],
    ids=str,
)
def test_each_activation_is_torchs(layout, activation, dtype, taps, place):
    named = without(arguments(layout, taps=taps, dtype=dtype, device=place), ["relu"])
    named["x"] *= torch.logspace(-3, 2.5, named["x"].numel(), device=place).view_as(named["x"])
    named["x"][0, 1, 1, 1] = math.nan
    got = depthwise_conv2d(**named, activation=activation, **{"tile_rows": 1} if taps[1] < 65 else {})
    want = getattr(torch.nn.functional, activation)(depthwise_conv2d(**named).double())
    close = 1e-13 if dtype == DOUBLE else 6e-7
    torch.testing.assert_close(got.double(), want, rtol=close, atol=close, equal_nan=True)


def test_channels_last_goes_in_and_comes_out_with_no_copy(place):
    named = arguments("NCHW", multiplier=2, device=place)
    expected = assert_right(named)
    x = named["x"].contiguous(memory_format=torch.channels_last)
    with torch.profiler.profile(record_shapes=True) as profile:
        got = depthwise_conv2d(**named | {"x": x})
    assert not [one for one in profile.events() if "copy" in one.name and [*x.shape] in one.input_shapes]
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert_same(got, expected)
    sliced = depthwise_conv2d(**named | {"x": torch.cat([x, x], 1)[:, 8:]})
    assert sliced.stride() == got.stride()
    assert_same(sliced, expected)


def test_under_autocast_it_casts_as_conv2d_does(device):
    named = arguments("NCHW", device=device)
    cast = {name: one.bfloat16() if torch.is_tensor(one) else one for name, one in named.items()}
    with torch.autocast(device.type, BFLOAT):
        got = depthwise_conv2d(**named | {"x": cast["x"]})
    assert_same(got, depthwise_conv2d(**cast))


@both_layouts
@pytest.mark.parametrize("size", [(0, 8, 9, 16), (2, 0, 9, 16), (2, 8, 0, 16), (2, 8, 9, 0)], ids=str)
def test_an_empty_input_gives_an_empty_result(layout, size, place):
    named = arguments(layout, size, device=place)
    assert depthwise_conv2d(**named).shape == named["x"].shape


@both_layouts
def test_padding_alone_gives_the_shift(layout, place):
    assert_right(arguments(layout, (2, 8, 0, 16), device=place) | {"padding": (3, 1)})


@both_layouts
@pytest.mark.parametrize("taps", [(3, 3), (2, 3)], ids=str)
def test_the_cpu_result_does_not_depend_on_the_thread_count(layout, taps):
    named, before = arguments(layout, (3, 24, 71, 300), taps), torch.get_num_threads()
    expected = assert_right(named)
    try:
        for threads in (1, 7):
            torch.set_num_threads(threads)
            assert_same(depthwise_conv2d(**named), expected)
    finally:
        torch.set_num_threads(before)


def test_a_compiled_caller_gets_the_same(device):
    named = arguments("NCHW", device=device)
    doubled = torch.compile(lambda **given: depthwise_conv2d(**given) * 2, backend="eager")
    assert_same(doubled(**named), depthwise_conv2d(**named) * 2)
