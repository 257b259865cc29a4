import pytest
import torch
from torch.autograd import forward_ad

from ops.depthwise import depthwise_conv2d, reference
from tests.kernels.depthwise.support import LAYOUTS, arguments
from tests.kernels.embeddings.support import normal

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
        ((4, 2), 2, {}),
        ((3, 2), 1, {"stride": (2, 3), "padding": "TF_SAME"}),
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
