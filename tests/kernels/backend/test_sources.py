"""Which edits recompile a kernel, and how the backend's modules depend on each other."""

import graphlib
import shutil

import pytest

from ops.backend.runtime import sources
from tests.support import ROOT

BENCHMARK_CODE = ("*bench.py", "peers.py", "reference.py", "torch_form.py", "fbgemm.py", "case.py")
KERNEL_FILES = sorted(
    str(file.relative_to(ROOT / "ops"))
    for pattern in ("cpu.py", "cuda.py", "*_kernel.py")
    for file in (ROOT / "ops").rglob(pattern)
    if file.parent.name != "backend"
)


@pytest.fixture
def ops(tmp_path, monkeypatch):
    """A copy of the package, to edit."""
    copy = shutil.copytree(ROOT / "ops", tmp_path / "ops", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sources, "OPS", copy)
    return copy


def append(file, line):
    with file.open("a") as opened:
        opened.write(f"{line}\n")


def changes_the_key(kernel, edited):
    before = sources.digest.__wrapped__(kernel)
    append(edited, "# edited")
    return sources.digest.__wrapped__(kernel) != before


@pytest.mark.parametrize("kernel", KERNEL_FILES)
def test_no_kernel_depends_on_benchmark_code(kernel):
    files = sources.dependencies(sources.OPS / kernel)
    assert sources.OPS / kernel in files
    assert [file for file in files if any(map(file.match, BENCHMARK_CODE))] == []


def test_an_edit_to_any_other_file_of_the_family_or_the_backend_changes_the_key(ops):
    files = [file for package in ("calibration", "backend") for file in (ops / package).rglob("*.py")]
    ignored = {file for file in files if not changes_the_key(ops / "calibration/cpu.py", file)}
    assert ignored == {file for file in files if any(map(file.match, BENCHMARK_CODE))}
    assert not changes_the_key(ops / "calibration/cpu.py", ops / "depthwise/arithmetic.py")


def test_a_new_file_counts_before_anything_imports_it(ops):
    assert changes_the_key(ops / "embeddings/bags/cpu.py", ops / "embeddings/quantize/tables.py")


@pytest.mark.parametrize(
    ("line", "imported"),
    [
        ("from ops.calibration.bench import CTR_WEIGHT", "calibration/bench.py"),
        ("from ops.calibration import bench", "calibration/reference.py"),
        ("import ops.calibration.peers", "backend/case.py"),
        ("from . import torch_form", "calibration/torch_form.py"),
        ("def later():\n    from ..depthwise.tiling import Tile", "depthwise/tiling.py"),
    ],
)
def test_whatever_a_kernels_helper_comes_to_import_counts(ops, line, imported):
    append(ops / "calibration/arithmetic.py", line)
    assert changes_the_key(ops / "calibration/cpu.py", ops / imported)


def test_a_users_kernel_depends_on_its_folder_the_backend_and_what_it_takes_from_a_family(ops, tmp_path):
    append(kernel := tmp_path / "mine.py", "from ops.calibration.arithmetic import probability")
    for edited in (tmp_path / "bench.py", ops / "backend/codegen/warp.py", ops / "calibration/arithmetic.py"):
        assert changes_the_key(kernel, edited)


def test_the_backend_has_no_import_cycle():
    imports = {file: sources.imports_of(file) for file in (sources.OPS / "backend").rglob("*.py")}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)
