import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Inductor would build and load a probe for each instruction set, and start a pool of processes that import
# torch. Both take longer than the tests' few graphs do.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Numba and torch.compile make millions of long-lived objects, which each collection would visit again.
gc.set_threshold(100_000, 20, 20)

SHARED_SWEEPS = {"sweep", "wrong", "main_job", "finished"}
FAMILIES = {"calibration", "depthwise", "embeddings", "sparsity"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if group := _group(item):
            item.add_marker(pytest.mark.xdist_group(group))


def _group(item):
    """Tests that share a sweep, or a family's kernels, go to one process, which does the work once."""
    if item.get_closest_marker("xdist_group"):
        return None
    family = "calibration" if item.path.stem == "test_main_job" else item.path.parent.name
    if getattr(item, "callspec", None) and item.callspec.params.get("place") == "emulated":
        return f"emulated_{family}"
    if family in FAMILIES and item.path.stem != "test_cuda" and not item.get_closest_marker("gpu"):
        return family
    return item.module.__name__ if SHARED_SWEEPS & set(item.fixturenames) else None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The device of the tensors, for each kind of kernel. A family's own `launched` sets up the emulator."""
    if request.param == "emulated":
        request.getfixturevalue("launched")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def free_gib():
    """A function that skips the test unless the GPU has so much memory to spare."""

    def require(gib):
        gc.collect()
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gib * 2**30:
            pytest.skip(f"needs {gib} GiB of GPU memory")

    return require
