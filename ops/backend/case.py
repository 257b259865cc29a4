"""What a family's benchmark functions expect of the case that they are given."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch

from ops.backend.checks import missing_for_cuda


class Case(Protocol):
    variant: str
    shape: Mapping[str, Any]
    dtype: torch.dtype
    device: torch.device
    seed: int


def skip_without_compiler(case: Case) -> str | None:
    """Why this library's kernels cannot run on the case's device, if they cannot."""
    return missing_for_cuda() if case.device.type == "cuda" else None
