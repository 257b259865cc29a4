"""What the families' adapters for FBGEMM share."""

from typing import Any

import torch


def operator(name: str) -> Any:
    """The overload itself, so that no Python wrapper or look-up is in FBGEMM's time."""
    import fbgemm_gpu  # noqa: F401  (registers the operators)

    return getattr(torch.ops.fbgemm, name).default


def why_unavailable(device: torch.device, name: str = "FloatToFused8BitRowwiseQuantized") -> str | None:
    """Why FBGEMM cannot run on `device`, to judge by the operator of that name."""
    if not operator(name).has_kernel_for_dispatch_key(device.type.upper()):
        return "this FBGEMM is built for the CPU alone: pip install fbgemm-gpu in its place"
    return None
