import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ops.depthwise import depthwise_conv2d
from tests.kernels.depthwise.support import (
    BFLOAT,
    DOUBLE,
    FLOAT,
    HALF,
    LAYOUTS,
    arguments,
    assert_right,
    on_cpu,
)
from tests.kernels.embeddings.support import assert_same

pytest.importorskip("numba_cuda")
from ops.depthwise import cuda, cuda_totals
from ops.depthwise.arithmetic import Axis, Form
from ops.depthwise.cuda_nchw import Pieces
from ops.depthwise.nhwc import Lanes

gpu, pooled, both_layouts = pytest.mark.gpu, pytest.mark.pooled, pytest.mark.parametrize("layout", LAYOUTS)
# Each choice of each kernel stands at least once.
KERNELS = [
    cuda._general(HALF),
    cuda._general(DOUBLE),
    cuda._nchw(Form(HALF, Axis(2, 1, 3), Axis(8, 1, 3)), True, Pieces(8, 1, 8)),
    cuda._nchw(Form(FLOAT, Axis(2, 2, 5), Axis(1, 2, 5), activation="gelu"), False, Pieces(1, 0, 1)),
    cuda._nhwc(Form(BFLOAT, Axis(2, 2, 3), Axis(3, 2, 3), activation="silu"), True, Lanes(2, 1)),
    cuda._nhwc(Form(FLOAT, Axis(1, 1, 1), Axis(2, 1, 9), banded=True), False, Lanes(1)),
    cuda._nchw_weight(Form(HALF, Axis(2, 1, 3), Axis(8, 1, 3)), Pieces(8, 1, 8)),
    cuda._nhwc_weight(Form(HALF, Axis(2, 2, 3), Axis(2, 2, 3)), 2),
    cuda._nchw_weight(Form(HALF, Axis(2, 1, 3), Axis(8, 1, 3), flipped=True), Pieces(8, 1, 8)),
    cuda._nhwc_weight(Form(HALF, Axis(2, 1, 3), Axis(2, 1, 3), flipped=True), 2),
    cuda_totals._totals(BFLOAT),
]


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_compiles_without_a_gpu_and_stays_in_registers_and_out_of_float64(kernel, capability):
    code = kernel.code(capability)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", code.resources)) == {"0"}
    assert (".f64" in code.ptx) == ("float64" in kernel.name)


@both_layouts
@pytest.mark.xdist_group("emulated_depthwise")
def test_all_three_stages_are_one_launch(layout, launched):
    assert_right(arguments(layout))
    assert [layout.lower() in name for name in launched] == [True]


@gpu
@both_layouts
@pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT, DOUBLE], ids=str)
@settings(max_examples=8)
@given(
    size=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(7, 40), st.integers(7, 40)),
    taps=st.sampled_from([3, 5, 7, 4]),
    multiplier=st.sampled_from([1, 2, 3]),
    stride=st.sampled_from([1, 2]),
    padding=st.sampled_from(["SAME", "TF_SAME", "VALID", (0, 5, 9, 1)]),
)
def test_the_tuned_tiles_match_the_reference(layout, dtype, size, taps, multiplier, stride, padding):
    named = arguments(layout, size, (taps, taps), multiplier, dtype, "cuda")
    assert_right(named | {"stride": stride, "padding": padding})


@gpu
@both_layouts
@pytest.mark.parametrize("taps", [(3, 3), (2, 3), (9, 9), (1, 65)], ids=str)
def test_gives_the_same_bits_as_the_cpu(layout, taps):
    named = arguments(layout, (3, 64, 56, 56), taps, device="cuda")
    assert_same(
        depthwise_conv2d(**named), depthwise_conv2d(**{name: on_cpu(one) for name, one in named.items()})
    )


@gpu
@pooled
@both_layouts
def test_it_allocates_only_its_output_and_can_be_captured(layout):
    named, fresh = (arguments(layout, device="cuda", seed=seed) for seed in (0, 9))
    expected, graph = assert_right(fresh), torch.cuda.CUDAGraph()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    depthwise_conv2d(**named)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
    with torch.cuda.graph(graph):
        result = depthwise_conv2d(**named)
    for name in ("x", "weight", "scale", "shift"):
        named[name].copy_(fresh[name])
    graph.replay()
    assert_same(result, expected)


@gpu
@pooled
@both_layouts
@pytest.mark.parametrize("taps", [(3, 3), (1, 65)], ids=str)
def test_more_than_2_to_the_31_elements_work(layout, taps, free_gib):
    free_gib(10)
    named = arguments(layout, (1, 64, 64, 64), taps, dtype=HALF, device="cuda")
    expected = assert_right(named)
    x = named["x"].new_zeros(2**13 + 1, 64, 64, 64)
    x[-1:] = named["x"]
    assert_same(depthwise_conv2d(**named | {"x": x})[-1:], expected)
