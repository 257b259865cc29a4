"""FBGEMM's operators, as rivals."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ops.backend.case import Case

_OPERATORS = {
    "plain": "histogram_binning_calibration",
    "by_feature": "histogram_binning_calibration_by_feature",
    "generic": "generic_histogram_binning_calibration_by_feature",
}


def fbgemm(case: Case, *args: Any) -> Callable[[], Any]:
    """The overload itself, so that no Python wrapper or look-up is in FBGEMM's time."""
    return functools.partial(_operator(case.variant), *args)


def fbgemm_skip(case: Case) -> str | None:
    if case.dtype == torch.float64:
        return "FBGEMM has no float64 calibration"
    if not _operator(case.variant).has_kernel_for_dispatch_key(case.device.type.upper()):
        return "this FBGEMM is built for the CPU alone: pip install fbgemm-gpu in its place"
    return None


def _operator(variant: str) -> Any:
    import fbgemm_gpu  # noqa: F401  (registers the operators)

    return getattr(torch.ops.fbgemm, _OPERATORS[variant]).default
