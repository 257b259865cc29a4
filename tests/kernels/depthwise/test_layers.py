import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ops.depthwise import DepthwiseConv2d, convert_, summary

FORMATS = pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)


@pytest.fixture(autouse=True)
def exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def depthwise(**options):
    return nn.Conv2d(8, 8, 3, padding=1, groups=8, **options)


def norm():
    layer = nn.BatchNorm2d(8)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return layer


def block():
    return nn.Sequential(nn.Conv2d(8, 8, 1), depthwise(), nn.ReLU(inplace=True))


def images(device="cpu", memory_format=torch.contiguous_format):
    return torch.randn(2, 8, 9, 16, device=device).contiguous(memory_format=memory_format)


def outcome(model, x, call=None):
    x = x.detach().requires_grad_()
    result = (call or model)(x)
    return result, *torch.autograd.grad(result.float().square().sum(), [x, *model.parameters()])


def assert_alike(got, want, tolerance=1e-4):
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@FORMATS
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"padding": "valid", "bias": False, "out_channels": 24},
        {"padding": "same", "kernel_size": (2, 3)},
        {"padding": (2, 1), "padding_mode": "reflect"},
        {"padding": 1, "padding_mode": "circular"},
    ],
    ids=str,
)
def test_the_layer_is_torchs_in_arguments_state_results_and_gradients(options, memory_format, device):
    options = {"in_channels": 8, "out_channels": 8, "kernel_size": 3, "groups": 8, "device": device} | options
    theirs, ours = (kind(**options).to(memory_format=memory_format) for kind in (nn.Conv2d, DepthwiseConv2d))
    ours.load_state_dict(theirs.state_dict())
    x = images(device, memory_format)
    got, want = outcome(ours, x), outcome(theirs, x)
    assert_alike(got, want)
    assert "ConvolutionBackward0" not in type(got[0].grad_fn).__name__
    assert got[2].stride() == ours.weight.stride() or options["out_channels"] > 8
    assert got[0].stride() == want[0].stride() or "padding_mode" in options
    assert_alike([ours(x[0])], [theirs(x[0])])


def test_converting_keeps_the_modules_their_parameters_and_their_hooks():
    model, calls = block(), []
    layer, before, state = model[1], list(model.parameters()), list(model.state_dict())
    layer.register_forward_hook(lambda *args: calls.append(1))
    assert convert_(convert_(model)) is model
    model(images())
    assert (model[1], type(layer), type(model[0]), calls) == (layer, DepthwiseConv2d, nn.Conv2d, [1])
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert list(model.state_dict()) == state
    assert type(convert_(depthwise())) is DepthwiseConv2d


def test_the_summary_says_which_layers_stay_torchs_and_why():
    class Standardised(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * 2

    class Named(nn.Conv2d):
        def __init__(self):
            super().__init__(8, 8, 3, groups=8)

    layers = [depthwise(), Named(), Standardised(8, 8, 3, groups=8), depthwise(stride=5), nn.Conv2d(8, 8, 3)]
    found = summary(convert_(nn.Sequential(*layers)))
    assert [(one.name, one.is_converted) for one in found.layers] == list(
        zip("0123", [1, 1, 0, 0], strict=True)
    )
    assert "Standardised with its own forward" in found.layers[2].note
    assert "strides of up to 4\n2 of 4 depthwise layers are converted." in repr(found)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no depthwise layer"):
        convert_(nn.Conv2d(8, 8, 3))
    with pytest.raises(TypeError, match=r"must be an nn\.Module, not dict"):
        convert_({})
    with pytest.raises(ValueError, match="groups must be in_channels, 8, in a depthwise layer, not 4"):
        DepthwiseConv2d(8, 8, 3, groups=4)
    model = nn.Sequential(depthwise(), norm())
    with pytest.raises(ValueError, match=r"'1' is in training mode.*model\.eval"):
        convert_(model, fold=True)
    assert type(model[0]) is nn.Conv2d


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


USES = {
    "compile": compiled,
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "checkpoint": lambda model, x: lambda x: checkpoint(model, x, use_reentrant=False),
}


@pytest.mark.filterwarnings("ignore:.*(Converting a tensor|torch.jit.trace)")
@FORMATS
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_converted_model_works_wherever_torchs_does(use, autocast, memory_format, device):
    if use == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    theirs = block().to(device, memory_format=memory_format)
    ours, x = convert_(copy.deepcopy(theirs)), images(device, memory_format)
    call = USES[use](ours, images(device, memory_format))
    with torch.autocast(device.type, torch.bfloat16, autocast):
        assert_alike(outcome(ours, x, call), outcome(theirs, x), 0.04 if autocast else 1e-4)


def test_transforms_complex_numbers_and_the_meta_device_go_to_torch():
    theirs, x = block(), images()
    ours = pickle.loads(pickle.dumps(convert_(copy.deepcopy(theirs))))
    for use in (
        lambda model: torch.func.vmap(model)(x),
        lambda model: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model: torch.func.jvp(model, (x,), (x,))[1],
        lambda model: torch.autograd.functional.jacobian(lambda x: model(x)[0, :2, 0, 0], x, vectorize=True),
    ):
        assert_alike([use(ours)], [use(theirs)])
    assert ours.to("meta")(x.to("meta")).shape == x.shape
    assert DepthwiseConv2d(8, 8, 3, dtype=torch.cfloat)(x.cfloat()).dtype == torch.cfloat


@pytest.mark.filterwarnings("error:Grad strides")
@FORMATS
def test_it_trains_under_ddp(memory_format, tmp_path):
    theirs, x = block().to(memory_format=memory_format), images(memory_format=memory_format)
    ours = convert_(copy.deepcopy(theirs))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        wrapped = nn.parallel.DistributedDataParallel(ours)
        for model in (wrapped, wrapped, theirs, theirs):
            model(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_alike(*([one.grad for one in model.parameters()] for model in (ours, theirs)))


@pytest.mark.gpu
@pytest.mark.pooled
@FORMATS
def test_a_training_step_replays_in_a_cuda_graph(memory_format):
    theirs, x = block().to("cuda", memory_format=memory_format), images("cuda", memory_format)
    ours = convert_(copy.deepcopy(theirs))
    graphed = torch.cuda.make_graphed_callables(ours, (images("cuda", memory_format).requires_grad_(),))
    assert_alike(outcome(ours, x, graphed), outcome(theirs, x))


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.Hardtanh(0, 6), "relu6"),
        (Swish(), "silu"),
        (nn.GELU(), "gelu"),
        (nn.Hardswish(), "hardswish"),
        (nn.GELU("tanh"), ""),
        (nn.LeakyReLU(1e-4), ""),
        (nn.Dropout(), ""),
    ],
    ids=str,
)
def test_folding_takes_the_norm_and_any_activation_that_it_knows(activation, name, device):
    theirs, x = nn.Sequential(depthwise(bias=False), norm(), activation).to(device).eval(), 3 * images(device)
    ours = convert_(convert_(copy.deepcopy(theirs), fold=True), fold=True)
    assert (ours[0].activation, summary(ours).layers[0].folded) == (name, ("1", "2") if name else ("1",))
    assert [type(one) for one in ours[1:]] == [nn.Identity, nn.Identity if name else type(activation)]
    with torch.no_grad():
        assert_alike([ours(x)], [theirs(x)], 1e-5)
    assert_alike(outcome(ours, x)[:2], outcome(theirs, x)[:2])


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm, self.act, self.wiring, self.calls = depthwise(), norm(), nn.ReLU(), wiring, []

    def forward(self, x):
        self.calls.append(1)
        return self.wiring(self, x)


@pytest.mark.parametrize(
    ("wiring", "folded"),
    [
        (lambda m, x: x + m.act(m.norm(m.conv(x))), ("norm", "act")),
        (lambda m, x: m.act(m.norm(m.conv(x)) + x), ("norm",)),
        (lambda m, x: m.act(m.norm(m.conv(m.act(x)))), ("norm",)),
        (lambda m, x: m.norm(m.act(m.conv(x))), ("act",)),
        (lambda m, x: m.act(m.norm(y := m.conv(x))) + y, ()),
        (lambda m, x: m.norm(m.conv(x)) + m.conv(-x), ()),
        (lambda m, x: m.norm(m.conv(x)) + m.norm(x), ()),
        (lambda m, x: m.norm(m.conv(x)) * m.conv.weight.sum(), ()),
        (lambda m, x: m.norm(m.conv(x)) if x.sum() > 0 else m.conv(x), ()),
    ],
)
def test_folding_follows_the_data_and_changes_no_result(wiring, folded):
    theirs, x = Wired(wiring).eval(), images()
    ours = convert_(copy.deepcopy(theirs), fold=True)
    [layer] = summary(ours).layers
    assert (layer.folded, bool(layer.note), ours.calls) == (folded, not folded, [])
    assert_alike([ours(x)], [theirs(x)], 1e-5)


def test_a_hooked_or_shared_module_is_not_folded():
    shared = norm()
    model = nn.Sequential(depthwise(), norm(), depthwise(), shared, shared).eval()
    model[1].register_forward_hook(lambda *args: None)
    assert [one.folded for one in summary(convert_(model, fold=True)).layers] == [(), ()]


@pytest.mark.parametrize("name", ["MobileNetV2", "EfficientNet"])
def test_every_layer_of_a_hugging_face_model_folds(name):
    transformers = pytest.importorskip("transformers")
    small = {
        "width_coefficient": 0.25,
        "depth_coefficient": 0.25,
        "hidden_dim": 320,
        "tf_padding": False,
    }
    model = transformers.AutoModel.from_config(getattr(transformers, f"{name}Config")(**small)).eval()
    layers = summary(convert_(model, fold=True)).layers
    assert {len(one.folded) for one in layers} == {2}
