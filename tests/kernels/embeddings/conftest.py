import pytest

from ops.backend.runtime.plans import planned
from ops.embeddings.bags import api as bags
from ops.embeddings.bags import layout, lookup
from ops.embeddings.quantize import api as quantize


@pytest.fixture
def launched(monkeypatch):
    """Sends CPU tensors to the CUDA kernels, emulated, and lists the launches."""
    pytest.importorskip("numba_cuda")
    from ops.embeddings.bags import cuda as bags_cuda
    from ops.embeddings.quantize import cuda as quantize_cuda
    from tests.support import emulator

    monkeypatch.setattr(quantize, "kernels_for", lambda family, device: quantize_cuda)
    monkeypatch.setattr(lookup, "kernels_for", lambda family, device: bags_cuda)
    monkeypatch.setattr(layout, "works_in_chunks", lambda device: True)
    # Nothing that is remembered may be shared with the tests of the CPU's kernels.
    monkeypatch.setattr(layout, "groups", layout.groups.__wrapped__)
    monkeypatch.setattr(bags, "look_up", planned(lookup._plan, [2, 3, 4]))
    for name in ("_quantize", "_dequantize"):
        monkeypatch.setattr(quantize, name, planned(getattr(quantize, f"_plan{name}"), [0], strided=True))
    return emulator.install(monkeypatch)
