"""ROCm, with a stand-in for torch's build and its GPU."""

from types import SimpleNamespace

import pytest
import torch

from ops.backend.case import skip_without_compiler
from runner import UsageError
from runner.execution import preflight
from tests.support.planning import device_named, planned, present


@pytest.fixture
def build(monkeypatch):
    def pretend(hip, gpus=1):
        monkeypatch.setattr(torch.cuda, "Event", dict)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        properties = SimpleNamespace(name="Card", major=9, L2_cache_size=1 << 20)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)

    return pretend


@pytest.mark.parametrize(
    ("hip", "gpus", "devices", "found", "messages"),
    [
        ("6.4", 1, "auto", ["cpu", "rocm"], []),
        ("6.4", 0, "auto", ["cpu"], ["device=rocm: no GPU was found"]),
        ("6.4", 1, "cuda,rocm:0", ["rocm:0"], ["device=cuda: this torch is built for ROCm"]),
        (None, 1, "auto", ["cpu", "cuda"], []),
        (None, 1, "cuda,rocm", ["cuda"], ["device=rocm: this torch is not built for ROCm"]),
    ],
)
def test_an_absent_device_is_left_out_with_a_message(build, said, hip, gpus, devices, found, messages):
    build(hip, gpus)
    assert present(devices) == found
    for line, message in zip(said, messages, strict=True):
        assert line.startswith(message)


@pytest.mark.parametrize(
    ("hip", "device", "words"),
    [(None, "rocm", "not built for ROCm"), ("6.4", "cuda", "device=rocm"), ("6.4", "rocm:1", "is rocm:0")],
)
def test_an_absent_device_alone_is_an_error(build, hip, device, words):
    build(hip)
    with pytest.raises(UsageError, match=words):
        present(device)


def test_torch_runs_and_what_needs_cuda_is_skipped_with_the_reason(build):
    build("6.4")
    case = planned("op=rmsnorm", "device=rocm", "timing.cuda_graph=true").cases[0]
    reasons = {impl.name: preflight.unmet_need(case, impl, bool) for impl in case.impls}
    assert (reasons["torch"], reasons["triton"]) == (None, "it needs the device cuda")
    assert case.settings["cuda_graph"]
    assert "need an NVIDIA GPU" in skip_without_compiler(
        SimpleNamespace(device=device_named("rocm").torch_device)
    )
    assert skip_without_compiler(SimpleNamespace(device=torch.device("cpu"))) is None


def test_cuda_and_rocm_count_once_towards_the_limit_on_cases():
    words = "op=softmax", "shape.rows=1", "shape.cols=1", "dtype=float"
    assert len(planned(*words, "repeats=50000").cases) == 3
    with pytest.raises(UsageError, match="100,002 cases"):
        planned(*words, "repeats=50001")
    with pytest.raises(UsageError, match="100,002 cases"):
        planned(*words, "repeats=50001", "device=cpu,rocm")
