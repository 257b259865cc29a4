"""A rival that is installed but does not load."""

import importlib
import pkgutil
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

from ops.backend.runtime import fbgemm
from ops.backend.runtime.peers import load_error
from tests.support import ROOT
from tests.support.command import environment, spawned, write

BROKEN = "raise OSError('undefined symbol: _ZN2at6Tensor\\nand many more lines')"
ADVICE = {
    "fbgemm_gpu": "needs FBGEMM 1.",
    "xformers": "xformers==0.0.35",
    "torchao": "torchao>=0.15,<0.19",
    "humming": "humming-kernels 0.1.19",
}


def peers():
    for file in sorted((ROOT / "conf" / "op").glob("*.yaml")):
        op = yaml.safe_load(file.read_text())
        for variant, own in op.get("variants", {"default": {}}).items():
            for name, impl in (op.get("impls", {}) | own.get("impls", {})).items():
                packages = impl.get("needs", {}).get("packages", []) if isinstance(impl, dict) else []
                for package in set(packages) - {"pyopencl"}:  # that one runs our own kernels
                    shape = op["fields"] | {"wire": "int8"} if file.stem == "merge" else op["fields"]
                    yield pytest.param(impl, variant, shape, package, id=f"{file.stem}-{variant}-{name}")


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts packages of these files in the place of any real ones."""
    before = set(sys.modules)

    def install(package, files):
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            monkeypatch.delitem(sys.modules, name)
            before.discard(name)
        write(tmp_path / package, files)
        monkeypatch.syspath_prepend(tmp_path)

    load_error.cache_clear()
    yield install
    load_error.cache_clear()
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in ADVICE:
            del sys.modules[name]


def case_of(variant, shape):
    return SimpleNamespace(variant=variant, shape=shape, dtype=torch.float32, device=torch.device("cpu"))


@pytest.mark.parametrize(("impl", "variant", "shape", "package"), list(peers()))
def test_every_peer_is_skipped_with_the_version_that_fits(impl, variant, shape, package, stand_in):
    stand_in(package, {"__init__.py": BROKEN})
    module = importlib.reload(importlib.import_module(impl["skip"].rpartition(".")[0]))
    assert package not in sys.modules, f"importing {module.__name__} must not import the peer"
    reason = pkgutil.resolve_name(impl["skip"])(case_of(variant, shape))
    assert "does not load" in reason
    assert ADVICE[package] in reason
    assert reason.endswith("(OSError: undefined symbol: _ZN2at6Tensor)")


def test_a_peer_that_imports_without_what_is_needed_of_it_is_skipped(stand_in):
    stand_in("torchao", {"__init__.py": "", "sparsity/sparse_api.py": "SemiSparseWeightConfig = None"})
    shape = {"rows": 16, "in_features": 64, "out_features": 64}
    reason = pkgutil.resolve_name("ops.sparsity.linear.peers.skip_torchao")(case_of("semi", shape))
    assert "no attribute 'BlockSparseWeightConfig'" in reason


@pytest.mark.parametrize(
    ("version", "cuda", "wanted"),
    [("2.13.0+cpu", None, "'fbgemm-gpu-cpu==1.8.*'"), ("2.11.0+cu130", "13.0", "'fbgemm-gpu==1.6.*'")],
)
def test_the_advice_follows_the_installed_torch(version, cuda, wanted, stand_in, monkeypatch):
    stand_in("fbgemm_gpu", {"__init__.py": BROKEN})
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert f"pip install {wanted}" in fbgemm.why_unavailable(torch.device("cpu"))


def test_the_command_measures_the_others_and_succeeds(tmp_path):
    site = write(tmp_path / "site", {"fbgemm_gpu/__init__.py": BROKEN})
    path = {"PYTHONPATH": f"{site}:{environment()['PYTHONPATH']}"}
    chosen = "dtype=float", "shape=tiny", "variant=plain", "device=cpu", "timing=quick"
    outcome = spawned(tmp_path, "op=hbc", *chosen, env=path)
    assert outcome.code == 0, outcome.out + outcome.err
    assert [outcome.row(impl)["status"] for impl in ("numba", "torch", "fbgemm")] == ["ok", "ok", "skipped"]
    assert "needs FBGEMM 1." in outcome.row("fbgemm")["reason"]
