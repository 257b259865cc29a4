import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ops.depthwise import reference
from tests.kernels.depthwise.support import (
    BFLOAT,
    DOUBLE,
    FLOAT,
    GOLDEN,
    HALF,
    LAYOUTS,
    arguments,
    assert_only_rounded,
    geometry,
    pairs,
)
from tests.kernels.embeddings.support import assert_same, load
from tests.support.opencl import opencl_device

pytestmark = pytest.mark.xdist_group("opencl")
PADS = st.integers(0, 4)
# Each dtype and layout is a build of its own, which takes a second.
NARROW = [(HALF, "NCHW"), (BFLOAT, "NHWC")]


@pytest.fixture(scope="module")
def opencl():
    opencl_device()
    from ops.depthwise import opencl

    return opencl


@pytest.fixture(scope="module")
def convolve(opencl):
    device = opencl_device()

    def run(x, weight, **options):
        if reason := opencl.why_unfit(device.queue.device, x.dtype, [x.shape]):
            pytest.skip(reason)
        return device.fetch(opencl.prepared(device.queue, x, weight, **options)(), x.dtype)

    return run


def with_gaps(tensor):
    return torch.stack([torch.full_like(tensor, math.nan), tensor], dim=-1)[..., 1]


def reversed_in_memory(tensor):
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


def broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


@pytest.mark.parametrize("file", GOLDEN, ids=lambda file: file.stem)
def test_each_stage_matches_what_tvm_recorded(convolve, file):
    stored = load(file)
    padding = stored["pads"].tolist() if stored["padding"] == "EXPLICIT" else stored["padding"]
    placement = {name: stored[name].tolist() for name in ("stride", "dilation")}
    placement |= {"padding": padding, "layout": stored["layout"]}
    columns = {name: stored[name] for name in ("scale", "shift")}
    for stage, more in {"conv": {}, "scale_shift": columns, "relu": columns | {"relu": True}}.items():
        got = convolve(stored["x"], stored["w"], **placement, **more)
        torch.testing.assert_close(got, stored[stage], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "layout"), [(FLOAT, "NCHW"), (FLOAT, "NHWC"), (DOUBLE, "NCHW"), *NARROW], ids=str
)
@settings(max_examples=25)
@given(
    size=st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(1, 11), st.integers(1, 19)),
    taps=pairs(7),
    multiplier=st.integers(1, 3),
    stride=pairs(3),
    dilation=pairs(3),
    padding=st.sampled_from(["SAME", "TF_SAME", "VALID"]) | PADS | st.tuples(PADS, PADS, PADS, PADS),
    dropped=st.sets(st.sampled_from(["scale", "shift", "relu"])),
    laid_out=st.sampled_from([torch.clone, with_gaps, reversed_in_memory, broadcast]),
    seed=st.integers(0, 2**31),
)
def test_odd_sizes_and_strided_inputs_match_the_reference_but_for_one_rounding(
    convolve, dtype, layout, size, taps, multiplier, stride, dilation, padding, dropped, laid_out, seed
):
    named = {
        name: laid_out(value) if torch.is_tensor(value) else value
        for name, value in arguments(layout, size, taps, multiplier, dtype, seed=seed).items()
        if name not in dropped
    } | {"stride": stride, "dilation": dilation, "padding": padding}
    geometry(named)  # discards a filter that is too large
    got = convolve(**named)
    assert got.dtype == dtype
    assert_only_rounded(got, named)


@pytest.mark.parametrize(("dtype", "layout"), NARROW, ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(convolve, dtype, layout):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = x[~(x.abs() < torch.finfo(FLOAT).tiny)]  # a device may flush what is subnormal in float32
    x = x.view((1, 1, -1, 1))
    got = convolve(x, torch.full((1, 1, 1, 1), 1.5, dtype=dtype), layout=layout)
    assert_same(got, (x.float() * 1.5).to(dtype))


def test_relu_keeps_nan(convolve):
    x = torch.tensor([math.nan, -math.inf, -1, 2, math.inf]).view(1, 1, 1, 5)
    assert_same(convolve(x, torch.ones(1, 1, 1, 1), relu=True), x.relu())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(0, 2, 3, 3), (2, 0, 3, 3), (1, 2, 0, 3)], ids=str)
def test_an_empty_input_gives_what_its_padding_does(convolve, layout, size):
    named = arguments(layout, size) | {"padding": 2}
    assert_same(convolve(**named), reference.depthwise_conv2d(**named).float())


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"weight": torch.ones(3, 1, 3, 3)}, "x has 8 channels, but weight has 3"),
        ({"weight": torch.ones(8, 1, 3, 3, dtype=HALF)}, "weight must be torch.float32"),
        ({"shift": torch.ones(7)}, "shift must have one entry for each of the 8 output channels"),
        ({"padding": 2**15}, "elements, and on this OpenCL device the limit is"),
    ],
)
def test_a_wrong_argument_is_refused(convolve, wrong, words):
    with pytest.raises((TypeError, ValueError), match=words):
        convolve(**arguments("NCHW") | wrong)


def test_double_is_unfit_for_a_device_without_it(opencl):
    device = SimpleNamespace(extensions="cl_khr_fp16 cl_khr_icd", max_mem_alloc_size=1 << 20)
    assert opencl.why_unfit(device, DOUBLE, [(4,)]) == "this OpenCL device has no double precision"
    assert opencl.why_unfit(device, FLOAT, [(4,)]) is None
