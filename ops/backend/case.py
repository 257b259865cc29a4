"""What a family's benchmark functions expect of the case that they are given."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

import torch

from ops.backend.runtime.checks import Choice, missing_for_cuda, one_of


class Case(Protocol):
    variant: str
    shape: Mapping[str, Any]
    dtype: torch.dtype
    device: torch.device
    seed: int
    params: Mapping[str, Any]


def chosen(case: Case, field: str, choices: Collection[Choice]) -> Choice:
    """A field of the shape that must be one of `choices`."""
    return one_of(f"shape.{field}", case.shape[field], choices)


def skip_without_compiler(case: Case) -> str | None:
    """Why this library's kernels cannot run on the case's device, if they cannot."""
    return missing_for_cuda() if case.device.type == "cuda" else None
