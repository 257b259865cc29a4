import math

import torch
from hypothesis import assume
from hypothesis import strategies as st

from ops.depthwise import depthwise_conv2d, reference
from ops.depthwise.geometry import geometry_of
from tests.kernels.embeddings.support import normal
from tests.support import ROOT

GOLDEN = sorted((ROOT / "tests" / "support" / "golden" / "depthwise").glob("*.npz"))
LAYOUTS = ["NCHW", "NHWC"]
HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


def arguments(layout, size=(2, 8, 9, 16), taps=(3, 3), multiplier=1, dtype=FLOAT, device="cpu", seed=0):
    """Those of a fused call, by name. `size` is in NCHW's order."""
    batch, channels, height, width = size
    shapes = {
        "x": size if layout == "NCHW" else (batch, height, width, channels),
        "weight": (channels, multiplier, *taps) if layout == "NCHW" else (*taps, channels, multiplier),
        "scale": (channels * multiplier,),
        "shift": (channels * multiplier,),
    }
    return {
        name: normal(*shape, dtype=dtype, device=device, seed=seed + number)
        for number, (name, shape) in enumerate(shapes.items())
    } | {"layout": layout, "relu": True}


def assert_right(named, **tile):
    got, x = depthwise_conv2d(**named, **tile), named["x"]
    assert (got.dtype, got.device, got.is_contiguous()) == (x.dtype, x.device, True)
    assert_only_rounded(got, named)
    return got


def assert_only_rounded(got, named):
    """Allows a rounding of the sum for each tap and for the scale, in float32 or wider, and the result's."""
    named = {name: on_cpu(value) for name, value in named.items()}
    got, kind, want = got.cpu().double(), torch.finfo(got.dtype), reference.depthwise_conv2d(**named)
    terms = reference.depthwise_conv2d(
        **{name: value.abs() if torch.is_tensor(value) else value for name, value in named.items()}
    )
    taps = math.prod(named["weight"].shape[2:] if named["layout"] == "NCHW" else named["weight"].shape[:2])
    # In double, the reference rounds too.
    unit = kind.eps if kind.bits == 64 else torch.finfo(FLOAT).eps / 2
    allowed = (taps + 2) * unit * terms + kind.eps / 2 * want.abs().clamp(min=kind.tiny)
    assert got.shape == want.shape
    near = want.isfinite() & ((got - want).abs() <= allowed)
    torch.testing.assert_close(got[~near], want[~near], rtol=0, atol=0, equal_nan=True)


def on_cpu(value):
    return value.cpu() if torch.is_tensor(value) else value


def pairs(most):
    return st.tuples(st.integers(1, most), st.integers(1, most))


def geometry(named):
    try:
        placement = named.get("stride", 1), named["padding"], named.get("dilation", 1), named["layout"]
        return geometry_of(named["x"].shape, named["weight"].shape, *placement)
    except ValueError:  # the filter is too large
        assume(False)
