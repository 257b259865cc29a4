from pathlib import Path

import torch

from ops.depthwise import depthwise_conv2d, reference
from tests.embeddings.support import normal

GOLDEN = sorted((Path(__file__).parents[1] / "golden" / "depthwise").glob("*.npz"))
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
    """Sums in float32 or wider leave a 16-bit result no error to speak of but its own rounding."""
    got, x = depthwise_conv2d(**named, **tile), named["x"]
    assert (got.dtype, got.device, got.is_contiguous()) == (x.dtype, x.device, True)
    want = reference.depthwise_conv2d(**{name: on_cpu(value) for name, value in named.items()})
    atol = 1e-13 if x.dtype == DOUBLE else 2e-5
    torch.testing.assert_close(
        got.cpu().double(), want, rtol=torch.finfo(x.dtype).eps / 2, atol=atol, equal_nan=True
    )
    return got


def on_cpu(value):
    return value.cpu() if torch.is_tensor(value) else value
