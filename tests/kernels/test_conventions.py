"""Every public function, module and tensor subclass against each of torch's conventions."""

import copy
import inspect
import io
import pickle
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ops import calibration, depthwise, embeddings, sparsity
from tests.kernels.embeddings.support import assert_same, normal

FLOAT, BY_MAGNITUDE = torch.float32, "largest_abs_values_greedy"
pytestmark = [
    pytest.mark.xdist_group("conventions"),
    pytest.mark.filterwarnings("ignore:(torch.export falls|this model is)"),
]


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Use(NamedTuple):
    model: nn.Module
    args: tuple
    follows_autocast: bool = False


def matrix(rows=8, cols=64, seed=0):
    return normal(rows, cols, dtype=FLOAT, seed=seed)


def calibrating(function, *middle):
    tables = torch.full([8], 9.0).double(), torch.arange(8).double()
    segments = torch.tensor([0, 5]), torch.tensor([1, 0, 1, 0, 0])

    def call(logit, values, lengths, examples, positives, edges):
        last = [edges if one is None else one for one in middle]
        return function(logit, *[values, lengths, 1] * bool(middle), examples, positives, *last, 0.4)

    return Use(
        Call(call), (matrix()[0, :5].clone(), *segments, *tables, torch.tensor([0.2, 0.3, 0.6]).double())
    )


def calibrated():
    module = calibration.HistogramBinningCalibration(4)
    module.update(matrix(), matrix(seed=1) > 0)
    return Use(module, (matrix(seed=2),))


def bags(**options):
    module = embeddings.TableBatchedEmbeddingBag.from_float([matrix(), matrix(seed=1)], "int4", **options)
    return Use(module, (torch.tensor([1, 2, 0, 2]), torch.tensor([0, 1, 1, 3, 4])))


def product(sparsify):
    return Use(
        Call(lambda x, weight: functional.linear(x, sparsify(weight))), (matrix(), matrix(seed=1)), True
    )


def activation(x, weight):
    active = functional.relu(sparsity.sparsify24(x)).square()
    return functional.linear(active, weight)


def converted(config):
    layer = nn.Linear(128, 64)
    sparsity.prune_blocks_(layer, 0.5, 32)
    sparsity.apply_fake_sparsity(layer)
    return Use(sparsity.sparsify_(nn.Sequential(layer), config), (matrix(8, 128),), True)


def image():
    return normal(2, 4, 6, 6, dtype=FLOAT)


def packed():
    return embeddings.quantize_tables(matrix(), [64])


# Each public name, with a use of it.
USES = {
    "histogram_binning_calibration": lambda: calibrating(calibration.histogram_binning_calibration),
    "histogram_binning_calibration_by_feature": lambda: calibrating(
        calibration.histogram_binning_calibration_by_feature, 4
    ),
    "generic_histogram_binning_calibration_by_feature": lambda: calibrating(
        calibration.generic_histogram_binning_calibration_by_feature, None
    ),
    "HistogramBinningCalibration": calibrated,
    "quantize_rowwise": lambda: Use(Call(embeddings.quantize_rowwise), (matrix(),)),
    "dequantize_rowwise": lambda: Use(Call(embeddings.dequantize_rowwise), (packed(),)),
    "quantize_tables": lambda: Use(Call(lambda x: embeddings.quantize_tables(x, [24, 40], 4)), (matrix(),)),
    "dequantize_tables": lambda: Use(Call(lambda x: embeddings.dequantize_tables(x, [64])), (packed(),)),
    "TableBatchedEmbeddingBag": bags,
    "TableBatchedEmbeddingBag, unpooled": lambda: bags(
        pooling="none", index_remapping=[torch.tensor([3, -1, 5]), None]
    ),
    "merge_pooled_embeddings": lambda: Use(
        Call(lambda a, b: embeddings.merge_pooled_embeddings([a, b], 8, a.device)), (matrix(), matrix(seed=1))
    ),
    "all_to_one_device": lambda: Use(
        Call(lambda x: embeddings.all_to_one_device([x + 1], x.device)), (matrix(),)
    ),
    "depthwise_conv2d": lambda: Use(
        Call(depthwise.depthwise_conv2d), (image(), normal(4, 1, 3, 3, dtype=FLOAT)), True
    ),
    "DepthwiseConv2d": lambda: Use(depthwise.DepthwiseConv2d(4, 4, 3), (image(),), True),
    "sparsify24": lambda: product(lambda weight: sparsity.sparsify24(weight, BY_MAGNITUDE)),
    "sparsify24_ste": lambda: product(sparsity.sparsify24_ste),
    "sparsify24_like": lambda: product(
        lambda weight: sparsity.sparsify24_like(weight + 1, sparsity.sparsify24(weight))
    ),
    "sparse24_largest_mask_2d": lambda: Use(Call(sparsity.sparse24_largest_mask_2d), (matrix(),)),
    "Sparse24Tensor": lambda: Use(Call(activation), (matrix().view(2, 4, 64), matrix(seed=1)), True),
    "Sparse24Linear": lambda: Use(sparsity.Sparse24Linear(64, 16), (matrix().view(2, 4, 64),), True),
    "SparseWeight": lambda: converted(sparsity.SemiSparseWeightConfig()),
    "SparseWeight, block": lambda: converted(sparsity.BlockSparseWeightConfig(32)),
    "SparseWeight, int8": lambda: converted(sparsity.Int8SemiSparseConfig()),
    "SparseWeight, int4": lambda: converted(sparsity.Int4SemiSparseConfig()),
}
MODULES = [name for name in USES if name[0].isupper() and name != "Sparse24Tensor"]
each_use = pytest.mark.parametrize("name", USES)


@pytest.fixture
def use(name, device):
    torch.manual_seed(0)
    model, args, follows_autocast = USES[name]()
    return Use(model.to(device), tuple(one.to(device) for one in args), follows_autocast)


def results(model, args):
    return [one.detach() for one in tree_leaves(model(*args))]


def forms(tensors):
    return [(one.shape, one.dtype) for one in tensors]


def other_values(args):
    return tuple(one.flip(-1) if one.dtype == FLOAT else one.clone() for one in args)


def test_the_table_has_every_public_name_that_computes():
    def computes(value):
        if inspect.isclass(value):
            return issubclass(value, nn.Module | torch.Tensor)
        return "Tensor" in str(inspect.signature(value).return_annotation)

    families = calibration, depthwise, embeddings, sparsity
    public = {name for family in families for name in family.__all__ if computes(getattr(family, name))}
    assert public == {name.partition(",")[0] for name in USES}


@each_use
@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
def test_it_exports(use, strict):
    exported, args = torch.export.export(use.model, use.args, strict=strict), other_values(use.args)
    assert_same(results(exported.module(), args), results(use.model, args))
    torch.export.save(exported, stored := io.BytesIO())
    stored.seek(0)
    assert_same(results(torch.export.load(stored).module(), args), results(use.model, args))


@each_use
def test_a_trace_of_real_tensors_records_it(use):
    with torch.no_grad():
        traced, args = make_fx(use.model)(*use.args), other_values(use.args)
        assert_same(results(traced, args), results(use.model, args))


@each_use
def test_fake_and_meta_tensors_give_the_results_form(use):
    expected = forms(results(use.model, use.args))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert forms(results(use.model, [mode.from_tensor(one) for one in use.args])) == expected
    found = results(use.model.to("meta"), [one.to("meta") for one in use.args])
    assert (forms(found), {one.device.type for one in found}) == (expected, {"meta"})


@each_use
def test_the_operators_that_it_calls_pass_opcheck(use, name):
    calls = {}

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if types:
                return NotImplemented
            if func.namespace == "opsweep":
                calls.setdefault(func, tree_map_only(torch.Tensor, torch.Tensor.detach, args))
            return func(*args, **kwargs or {})

    with Recording():
        use.model(*use.args)
    assert calls or name in (
        "merge_pooled_embeddings",
        "all_to_one_device",
    )  # on one device, those are torch's
    for operator, args in calls.items():
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@each_use
def test_under_autocast_a_product_is_narrowed_and_the_rest_is_unchanged(use, device):
    expected = results(use.model, use.args)
    with torch.autocast(device.type, torch.bfloat16):
        found = results(use.model, use.args)
    if not use.follows_autocast:
        return assert_same(found, expected)
    assert found[0].dtype == torch.bfloat16
    assert (found[0] - expected[0]).norm() < 0.1 * expected[0].norm()  # rounding may change a 2:4 mask
    return None


@each_use
def test_inference_mode_takes_objects_from_outside_it_and_leaves_them_usable(use):
    with torch.inference_mode():
        inside = results(use.model, use.args), results(use.model, [one.clone() for one in use.args])
    recorded = use.model(*use.args)
    for found in inside:
        assert_same(found, [one.detach() for one in tree_leaves(recorded)])
    if getattr(recorded, "requires_grad", False):
        recorded.sum().backward()


def through_torch_save(value, **options):
    torch.save(value, stored := io.BytesIO())
    stored.seek(0)
    return torch.load(stored, **options)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": lambda value: through_torch_save(value, weights_only=not isinstance(value, nn.Module)),
}
each_copy = pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)


@each_copy
@pytest.mark.parametrize("name", MODULES)
def test_a_module_that_has_run_can_be_copied(use, copied):
    expected, twin = results(use.model, use.args), copied(use.model)
    for tensor in use.model.state_dict().values():
        if type(tensor) is torch.Tensor:
            tensor.zero_()
    assert_same(results(twin, use.args), expected)


def subclasses(device):
    x = matrix(12, 128).to(device)
    layer = sparsity.sparsify_(nn.Linear(128, 64, device=device), sparsity.Int8SemiSparseConfig())
    halves = sparsity.sparsify24(x.half())
    return [
        sparsity.sparsify24(x),
        halves,
        halves.t(),
        halves.view(3, 4, 128),
        nn.Parameter(halves),
        layer.weight,
    ]


@each_copy
def test_a_tensor_subclass_can_be_copied(copied, device):
    for tensor in subclasses(device):
        twin = copied(tensor)
        assert (type(twin), twin.stride(), twin.requires_grad) == (
            type(tensor),
            tensor.stride(),
            tensor.requires_grad,
        )
        assert isinstance(twin, nn.Parameter) == isinstance(tensor, nn.Parameter)
        assert_same(twin.to_dense().detach(), tensor.to_dense().detach())


def test_a_tensor_subclass_from_outside_works_in_inference_mode(device):
    for tensor in subclasses(device):
        x = torch.ones(2, tensor.shape[-1], dtype=tensor.dtype, device=device)
        with torch.inference_mode():
            views = [tensor.detach(), tensor.clone(), *([tensor.t().t()] if tensor.ndim == 2 else [])]
            for view in views:
                assert_same(view.to_dense(), tensor.to_dense())
            found = functional.linear(*(x, tensor)[:: 1 if tensor.ndim == 2 else -1])
        assert_same(found, functional.linear(*(x, tensor)[:: 1 if tensor.ndim == 2 else -1]).detach())


def test_a_tensor_subclass_is_refused_as_a_dense_tensors_data(device):
    for tensor in subclasses(device):
        dense = nn.Parameter(torch.ones(tensor.shape, dtype=tensor.dtype, device=device))
        with pytest.raises(TypeError, match=r"another tensor's data: assign its \.to_dense"):
            dense.data = tensor
        assert dense.sum() == dense.numel()


PARAMETRISED = {
    "sparsify24": lambda: (
        nn.Linear(64, 16),
        Call(lambda weight: sparsity.sparsify24(weight, BY_MAGNITUDE, "24dense")),
    ),
    "sparsify24_ste": lambda: (nn.Linear(64, 16), Call(sparsity.sparsify24_ste)),
    "Sparse24Linear": lambda: (sparsity.Sparse24Linear(64, 16), nn.Tanh()),
    "DepthwiseConv2d": lambda: (depthwise.DepthwiseConv2d(4, 4, 3), nn.Tanh()),
}


@pytest.mark.parametrize("keeps", [True, False], ids=["kept", "dropped"])
@pytest.mark.parametrize("name", PARAMETRISED)
def test_a_parametrisation_trains_and_can_be_removed(name, keeps, device):
    layer, parametrisation = PARAMETRISED[name]()
    x, weight = (image() if name == "DepthwiseConv2d" else matrix()).to(device), layer.to(device).weight
    plain = results(layer, [x])
    parametrize.register_parametrization(layer, "weight", parametrisation)
    layer(x).sum().backward()
    assert weight.grad.any()
    changed = results(layer, [x])
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=keeps)
    assert layer.weight is weight
    torch.testing.assert_close(results(layer, [x]), changed if keeps else plain)
