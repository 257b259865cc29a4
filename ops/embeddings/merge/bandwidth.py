"""The benchmark of one copy from a device to another. Pinned host memory counts as a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case

HOST = "host"


def skip(case: Case) -> str | None:
    gpus = [device for device in _ends(case) if device.type == "cuda"]
    if any(gpu.index >= torch.cuda.device_count() for gpu in gpus):
        return "this machine has no such GPU"
    return "a GPU's copies are measured with device=cuda" if gpus and case.device.type == "cpu" else None


def inputs(case: Case) -> tuple[Tensor]:
    source = _empty(case, _ends(case)[0])
    return (source.uniform_(-1, 1, generator=torch.Generator(source.device).manual_seed(case.seed)),)


def copy(case: Case, source: Tensor) -> Callable[[], Tensor]:
    target = _empty(case, _ends(case)[1])
    others = {device for device in _ends(case) if device.type == "cuda"} - {case.device}
    on_the_host = case.device.type == "cuda" and source.is_cpu and target.is_cpu

    def run() -> Tensor:
        # The clock sees the case's stream alone, so the copy must start and end within it.
        for device in others:
            torch.cuda.current_stream(device).wait_stream(torch.cuda.current_stream(case.device))
        if on_the_host:
            torch.cuda.current_stream(case.device).synchronize()
        target.copy_(source, non_blocking=True)
        for device in others:
            torch.cuda.current_stream(case.device).wait_stream(torch.cuda.current_stream(device))
        return target

    return run


def bytes_copied(case: Case) -> int:
    return int(case.shape["megabytes"] * 10**6)


def metrics(case: Case) -> dict[str, Any]:
    source, target = _ends(case)
    if not torch.cuda.is_available():
        return {"notes": ["with no GPU, host memory falls back to pageable"]}
    if (
        source.type == target.type == "cuda"
        and source != target
        and not torch.cuda.can_device_access_peer(source, target)
    ):
        return {"notes": ["without peer access, the copy falls back to staging"]}
    return {}


def _ends(case: Case) -> list[torch.device]:
    ends = [case.shape[field] for field in ("src", "dst")]
    if not all(end == HOST or (type(end) is int and end >= 0) for end in ends):
        raise ValueError(f"src and dst must each be {HOST} or the number of a GPU, not {ends}")
    return [torch.device("cpu") if end == HOST else torch.device("cuda", end) for end in ends]


def _empty(case: Case, device: torch.device) -> Tensor:
    pinned = device.type == "cpu" and torch.cuda.is_available()
    return torch.empty(
        bytes_copied(case) // case.dtype.itemsize, dtype=case.dtype, device=device, pin_memory=pinned
    )
