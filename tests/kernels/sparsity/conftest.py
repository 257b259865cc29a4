import pytest

from ops.sparsity import matrix


@pytest.fixture
def launched(monkeypatch):
    """Sends CPU tensors to the CUDA kernels, emulated, and lists the launches."""
    pytest.importorskip("numba_cuda")
    from ops.sparsity import cuda
    from tests.support import emulator

    monkeypatch.setattr(matrix, "kernels_for", lambda family, device: cuda)
    return emulator.install(monkeypatch)
