import pytest

from ops.backend.runtime.plans import planned
from ops.depthwise import launches


@pytest.fixture
def launched(monkeypatch):
    """Sends CPU tensors to the CUDA kernels, emulated, and lists the launches."""
    pytest.importorskip("numba_cuda")
    from ops.depthwise import cuda
    from tests.support import emulator

    monkeypatch.setattr(launches, "kernels_for", lambda family, device: cuda)
    monkeypatch.setattr(launches, "_forward", planned(launches._plan_forward, [0], strided=True))
    monkeypatch.setattr(launches, "_backward", planned(launches._plan_backward, [0, 1], strided=True))
    monkeypatch.setattr(cuda, "WEIGHT_THREADS", 64)  # so that a thread has several tiles
    return emulator.install(monkeypatch)
