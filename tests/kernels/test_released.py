"""What earlier releases promised: their public names, and the states that they saved."""

import inspect
import json
import pkgutil

import pytest
import torch
from torch import nn

from ops.embeddings import TableBatchedEmbeddingBag
from tests.kernels.embeddings.support import assert_same
from tests.kernels.sparsity.linear.support import converted
from tests.kernels.sparsity.support import HALF, assert_near
from tests.support import ROOT

RELEASED = ROOT / "tests" / "support" / "released"
NAMES = [
    pytest.param(path, parameters, id=f"{file.parent.name}-{path}")
    for file in sorted(RELEASED.glob("*/names.json"))
    for path, parameters in json.loads(file.read_text()).items()
    if path.startswith("ops.")
]
STATES = sorted(RELEASED.glob("*/states/*.pt"))


@pytest.mark.parametrize(("path", "parameters"), NAMES)
def test_a_released_name_exists_with_its_parameters(path, parameters):
    if "opencl" in path:
        pytest.importorskip("pyopencl")
    module, _, name = path.rpartition(".")
    now = inspect.signature(pkgutil.resolve_name(f"{module}:{name}")).parameters
    added = [one for one in now.values() if one.name not in parameters]
    assert [name for name in now if name in parameters] == parameters
    assert [one for one in added if one.default is one.empty or one.kind is not one.KEYWORD_ONLY] == []


def module_for(kind, device):
    """Of the saved module's sizes, with other values."""
    if kind == "bags":
        tables = [torch.ones(20, 16, device=device), torch.ones(9, 8, device=device)]
        return TableBatchedEmbeddingBag.from_float(tables, ["int4", "int8"])
    return converted(nn.Sequential(nn.Linear(96, 80)).to(device, HALF), kind)


@pytest.mark.parametrize("assign", [False, True], ids=["copied", "assigned"])
@pytest.mark.parametrize("file", STATES, ids=lambda file: f"{file.parents[1].name}-{file.stem}")
def test_a_released_state_loads_and_computes_what_it_did(file, assign, device):
    saved, module = torch.load(file, map_location=device, weights_only=True), module_for(file.stem, device)
    module.load_state_dict(saved["state"], assign=assign)
    if file.stem == "bags":
        assert_same(module(*saved["x"]), saved["y"])
    else:  # the order of a product's sums depends on the processor
        assert_near(module(saved["x"]), saved["y"])
