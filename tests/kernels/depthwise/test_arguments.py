import pytest
import torch

from ops.depthwise import depthwise_conv2d
from tests.kernels.depthwise.support import arguments


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (
            {"weight": torch.ones(8, 1, 11, 3), "padding": "VALID"},
            ValueError,
            "reaches over 11x3.*VALID.*9x16",
        ),
        ({"dilation": 5, "padding": 0}, ValueError, "reaches over 11x11"),
        ({"weight": torch.ones(7, 1, 3, 3)}, ValueError, "x has 8 channels, but weight has 7"),
        ({"layout": "NHWC"}, ValueError, r"x has 16 channels.*\(KH, KW, C, M\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1, not 0"),
        ({"stride": [1, 0]}, ValueError, "stride must be at least 1, not 0"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must be an integer, or a list of 2"),
        ({"stride": "2x2"}, TypeError, "stride must be an integer, or a list of 2, not '2x2'"),
        ({"stride": 1.5}, TypeError, "stride must be an integer"),
        ({"stride": 2**40}, ValueError, "under 2\\^30"),
        ({"dilation": 0}, ValueError, "dilation must be at least 1"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": (1, 1, 1)}, ValueError, "padding must be an integer, or a list of 2 or 4"),
        ({"padding": "same"}, ValueError, "padding must be 'SAME', 'VALID', 'TF_SAME' or integers"),
        ({"layout": "CHWN"}, ValueError, "layout must be"),
        ({"relu": "yes"}, ValueError, "relu must be"),
        ({"x": torch.ones(8, 9, 16)}, ValueError, "x must have the four dimensions NCHW"),
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(2, 8, 9, 16, dtype=torch.int32)}, TypeError, "x must be torch.float16"),
        ({"weight": torch.ones(8, 3, 3)}, ValueError, "weight must have the four dimensions"),
        ({"weight": torch.ones(8, 1, 0, 3)}, ValueError, "at least 1x1"),
        ({"weight": torch.ones(8, 1, 3, 3).half()}, TypeError, "weight must be torch.float32"),
        ({"weight": torch.ones(8, 1, 3, 3, device="meta")}, ValueError, "weight is on meta"),
        ({"scale": torch.ones(1)}, ValueError, "scale must have one entry for each of the 8"),
        ({"scale": None, "shift": torch.ones(8, 1, 1)}, ValueError, "shift must have one entry"),
        ({"scale": 2.0}, TypeError, "scale must be a tensor"),
        ({"tile_rows": 0}, ValueError, "tile_rows must be at least 1"),
        ({"unroll": 17}, ValueError, "unroll may be at most 16"),
        ({"tile_cols": 2, "stride": 5}, ValueError, "tile_cols does not apply here: .* strides of up to 4"),
        ({"activation": "tanh", "relu": False}, ValueError, "activation must be 'relu' or 'relu6' or"),
        ({"activation": "silu"}, ValueError, "relu=True cannot go with activation='silu'"),
    ],
)
def test_a_wrong_argument_is_named(change, error, words):
    with pytest.raises(error, match=words):
        depthwise_conv2d(**arguments("NCHW") | change)
