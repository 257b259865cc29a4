"""What the parts' adapters for FBGEMM share."""

from typing import Any

import torch

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}


def operator(name: str) -> Any:
    """The overload itself, so that no look-up is in FBGEMM's time."""
    import fbgemm_gpu  # noqa: F401  (registers the operators)

    return getattr(torch.ops.fbgemm, name).default


def lacks(device: torch.device) -> str | None:
    if not operator("FloatToFused8BitRowwiseQuantized").has_kernel_for_dispatch_key(device.type.upper()):
        return "this FBGEMM is built for the CPU alone: pip install fbgemm-gpu in its place"
    return None
