import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED_SWEEPS = {"sweep", "wrong", "main_job", "finished"}
FAMILIES = {"calibration", "embeddings"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if group := _group(item):
            item.add_marker(pytest.mark.xdist_group(group))


def _group(item):
    """Tests that share a sweep, or a family's CPU kernels, go to one process, which does the work once."""
    if item.get_closest_marker("xdist_group"):
        return None
    family = "calibration" if item.path.stem == "test_main_job" else item.path.parent.name
    if family in FAMILIES and item.path.stem != "test_cuda" and not item.get_closest_marker("gpu"):
        return family
    return item.module.__name__ if SHARED_SWEEPS & set(item.fixturenames) else None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
