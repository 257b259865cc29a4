"""`ops` keeps working on a torch that has dropped its private names."""

import ast
import collections
import importlib.util
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from ops import embeddings
from ops.backend.runtime import torch_private
from tests.kernels.backend.without_private_names import private_names_removed
from tests.kernels.embeddings.support import assert_same, normal
from tests.support import ROOT

PRIVATE = re.compile(r"_[A-Za-z]\w*")
# These are not torch's: a named tuple's methods, and Numba's.
OTHERS = {*dir(collections.namedtuple("Any", "")), "_rebuild", "_reduce"}
# Between them they reach every fallback that a CPU can.
SAMPLE = [
    "backend/test_plans.py",
    "compile/test_dense.py::test_a_frozen_filter_and_a_pass_without_gradients",
    "compile/test_sparsity.py::test_results_and_gradients_are_the_eager_ones[cpu-activations]",
    "depthwise/test_gradients.py::test_a_forward_derivative_is_refused_not_dropped",
    "sparsity/linear/test_in_use.py::test_a_tangent_is_refused_and_never_dropped",
    "sparsity/linear/test_in_use.py::test_wrapped_inputs_and_tracers_go_through_the_operator",
    "sparsity/test_tensor.py::test_a_sparse_gradient_turns_dense_where_it_must",
    "test_released.py::test_a_released_state_loads_and_computes_what_it_did",
]


def own_names(nodes):
    stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    functions = (node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return {*functions, *(getattr(node, "id", None) or getattr(node, "attr", None) for node in stored)}


def private_names(tree, own):
    """Those that are read, imported, overridden or spelt in a string, unless `ops` defines them itself."""
    inherited = {*dir(nn.Module), *dir(torch.Tensor), *dir(torch.autograd.Function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and PRIVATE.fullmatch(node.attr):
            if node.attr not in own or re.match(r"(torch|aten|Tensor|super)\b", ast.unparse(node.value)):
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            if re.search(r"\btorch\b.*\b_[A-Za-z]", ast.unparse(node)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.search(r"torch[.:]_", node.value) or (
                PRIVATE.fullmatch(node.value) and node.value not in own
            ):
                yield node.value
        elif isinstance(node, ast.ClassDef) and node.bases:
            yield from filter(PRIVATE.fullmatch, own_names(node.body) & inherited)


def test_no_other_module_uses_a_private_name_of_torch():
    trees = {file: ast.parse(file.read_text()) for file in (ROOT / "ops").rglob("*.py")}
    del trees[ROOT / "ops/backend/runtime/torch_private.py"]
    own = own_names([node for tree in trees.values() for node in ast.walk(tree)]) | OTHERS
    found = {(file.name, name) for file, tree in trees.items() for name in private_names(tree, own)}
    assert found == set()


@pytest.mark.parametrize(
    "code",
    [
        "torch._C",
        "from torch.utils._pytree import tree_map",
        "from torch import _dynamo",
        "module._parameters",
        "getattr(torch, '_cslt_compress')",
        "class Mine(Module):\n def _apply(self): ...",
    ],
)
def test_the_search_finds_each_way_to_use_one(code):
    assert list(private_names(ast.parse(code), {"_apply"}))


def test_results_are_the_same_without_the_names():
    options = "-q", "-p", "tests.kernels.backend.without_private_names", "-p", "no:cacheprovider"
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/kernels/{test}" for test in SAMPLE)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "torch's private names are removed" in done.stdout


@pytest.fixture(scope="module")
def fallbacks():
    """A second copy of the module, which found none of the names."""
    module = importlib.util.module_from_spec(torch_private.__spec__)
    with private_names_removed(), mock.patch.object(torch.Tensor, "_make_wrapper_subclass", None):
        torch_private.__spec__.loader.exec_module(module)
    return module


def test_this_torch_has_the_fast_paths():
    assert torch_private.EMPTY_STRIDED["cpu"] is torch._C._dynamo.guards._empty_strided_cpu
    guard = torch_private.tensor_guard([torch.ones(2)], [[2]])
    assert isinstance(guard.__self__, torch._C._dynamo.guards.TensorGuards)
    assert isinstance(torch_private.TRACED, frozenset)
    assert torch_private.count_dispatch_modes() == 0


def test_the_plain_guard_agrees_with_torchs(fallbacks):
    x = torch.ones(4, 3)
    others = x, x[:2], x[:, :2], x[0], x[None], x.t().contiguous().t(), x.half(), x.to("meta"), x._neg_view()
    others += x.to_sparse(), nn.Parameter(x, False), x.clone().requires_grad_()
    fast, plain = (module.tensor_guard([x], [[None, 3]]) for module in (torch_private, fallbacks))
    assert list(map(plain, others)) == list(map(fast, others)) == [True] * 2 + [False] * 10


def test_the_raw_stream_comes_from_the_public_one(fallbacks, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=70 + device))
    assert fallbacks.current_stream(1) == 71
    assert fallbacks.current_gpu is torch.cuda.current_device


@pytest.mark.gpu
def test_on_a_gpu_the_fallbacks_give_what_the_private_names_do(fallbacks):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for module in (torch_private, fallbacks):
            assert module.current_stream(module.current_gpu()) == stream.cuda_stream
            assert module.EMPTY_STRIDED["cuda"]((2,), (1,), torch.half).device == stream.device


def test_a_missing_compressor_is_an_error_that_sends_products_the_dense_way(fallbacks):
    with pytest.raises(RuntimeError, match="cannot compress"):
        fallbacks.cusparselt_compress(torch.ones(64, 64))


def test_the_one_name_without_a_substitute_is_named_when_it_is_needed(fallbacks):
    with pytest.raises(RuntimeError, match=r"a Parameter needs Tensor\._make_wrapper_subclass"):
        fallbacks.make_wrapper_subclass(nn.Parameter, (2, 2))


def test_a_modules_tables_are_rebuilt_from_its_public_methods():
    layer = nn.BatchNorm1d(2)
    layer.first = layer.second = nn.Sequential(nn.ReLU())
    public = SimpleNamespace(**{name: getattr(layer, name) for name in dir(layer) if "named_" in name})
    for table in (torch_private.parameters_of, torch_private.buffers_of, torch_private.children_of):
        assert table(public) == table(layer) != {}


def test_an_operator_without_a_schema_is_judged_by_its_name():
    for operator, mutating in ((torch.ops.aten.add_.Tensor, True), (torch.ops.aten.add.Tensor, False)):
        bare = SimpleNamespace(overloadpacket=operator.overloadpacket)
        assert torch_private.is_mutating(bare) == torch_private.is_mutating(operator) == mutating


def test_a_merge_on_given_streams_leaves_the_graph_without_an_explicit_break(monkeypatch):
    def merged(parts):
        return 2 * embeddings.merge_pooled_embeddings(parts, 3, "cpu", streams=[None, None])

    compiled, parts = torch.compile(merged, backend="eager"), [normal(3, 4)] * 2
    monkeypatch.setattr(torch_private, "torch", SimpleNamespace())
    assert_same(compiled(parts), 2 * torch.cat(parts, 1))
