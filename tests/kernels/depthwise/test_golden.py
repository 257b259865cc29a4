import pytest
import torch

from ops.depthwise import depthwise_conv2d, reference, torch_form
from ops.depthwise.geometry import geometry_of
from tests.kernels.depthwise.support import GOLDEN
from tests.kernels.embeddings.support import load

every_file = pytest.mark.parametrize("file", GOLDEN, ids=lambda file: file.stem)


def placement(stored):
    padding = stored["pads"].tolist() if stored["padding"] == "EXPLICIT" else stored["padding"]
    steps = {name: stored[name].tolist() for name in ("stride", "dilation")}
    return steps | {"padding": padding, "layout": stored["layout"]}


def test_all_the_vectors_are_here():
    assert len(GOLDEN) == 20


@every_file
def test_each_stage_matches_what_tvm_recorded(file, place):
    stored = load(file, place)
    columns = {name: stored[name] for name in ("scale", "shift")}
    for stage, more in {"conv": {}, "scale_shift": columns, "relu": columns | {"relu": True}}.items():
        got = depthwise_conv2d(stored["x"], stored["w"], **placement(stored), **more)
        torch.testing.assert_close(got, stored[stage], rtol=1e-5, atol=1e-5)


@every_file
def test_the_pads_the_reference_and_the_torch_form_match_too(file):
    stored = load(file)
    x, weight = stored["x"], stored["w"]
    g = geometry_of(x.shape, weight.shape, **placement(stored))
    assert [g.top, g.left, g.bottom, g.right] == stored["pads"].tolist()
    torch.testing.assert_close(reference.depthwise_conv2d(x, weight, **placement(stored)), stored["conv_ref"])
    rival = torch_form.prepared(x, weight, stored["scale"], stored["shift"], True, g)
    torch.testing.assert_close(rival(), stored["relu"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("padding", "taps", "stride", "expected"),
    [
        ("SAME", 2, 1, [1, 3, 5, 7, 9, 11]),
        ("TF_SAME", 2, 1, [3, 5, 7, 9, 11, 6]),
        ("SAME", 3, 2, [3, 9, 15]),
        ("TF_SAME", 3, 2, [6, 12, 11]),
    ],
)
def test_tvm_and_tensorflow_place_the_window_differently(padding, taps, stride, expected):
    x, weight = torch.arange(1.0, 7).view(1, 1, 1, 6), torch.ones(1, 1, 1, taps)
    for function in (depthwise_conv2d, reference.depthwise_conv2d):
        assert function(x, weight, stride=stride, padding=padding).flatten().tolist() == expected
