import pytest

from ops.backend.runtime.plans import planned
from ops.depthwise import api


@pytest.fixture
def launched(monkeypatch):
    """Sends CPU tensors to the CUDA kernels, emulated, and lists the launches."""
    pytest.importorskip("numba_cuda")
    from ops.depthwise import cuda
    from tests.support import emulator

    monkeypatch.setattr(api, "kernels_for", lambda family, device: cuda)
    monkeypatch.setattr(api, "_run", planned(api._plan, batched=[0]))
    return emulator.install(monkeypatch)
