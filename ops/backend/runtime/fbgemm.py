"""What the families' adapters for FBGEMM share."""

from typing import Any

import torch

from ops.backend.runtime.peers import why_not_loaded

# Each release of FBGEMM is built for one of torch: 1.6 for 2.11, 1.8 for 2.13.
_MINOR_VERSIONS_BEHIND_TORCH = 5


def operator(name: str) -> Any:
    """The overload itself, so that no Python wrapper or look-up is in FBGEMM's time."""
    import fbgemm_gpu  # noqa: F401  (registers the operators)

    return getattr(torch.ops.fbgemm, name).default


def why_unavailable(
    device: torch.device, name: str = "FloatToFused8BitRowwiseQuantized", modules: tuple[str, ...] = ()
) -> str | None:
    """Why FBGEMM cannot run on `device`, to judge by the operator of that name and by these submodules."""
    needed = "fbgemm_gpu:", f"torch:ops.fbgemm.{name}", *(f"fbgemm_gpu.{module}:" for module in modules)
    if reason := why_not_loaded("FBGEMM", _advice(), *needed):
        return reason
    if not operator(name).has_kernel_for_dispatch_key(device.type.upper()):
        return "this FBGEMM is built for the CPU alone: pip install fbgemm-gpu in its place"
    return None


def _advice() -> str:
    major, minor = torch.__version__.split(".")[:2]
    version = f"1.{int(minor) - _MINOR_VERSIONS_BEHIND_TORCH}"
    package = "fbgemm-gpu" if torch.version.cuda else "fbgemm-gpu-cpu"
    return f"torch {major}.{minor} needs FBGEMM {version}, so pip install '{package}=={version}.*'"
