"""FBGEMM's operators, as rivals."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ops.backend.case import Case
from ops.backend.runtime.fbgemm import operator, why_unavailable

_OPERATORS = {
    "plain": "histogram_binning_calibration",
    "by_feature": "histogram_binning_calibration_by_feature",
    "generic": "generic_histogram_binning_calibration_by_feature",
}


def fbgemm(case: Case, *args: Any) -> Callable[[], Any]:
    return functools.partial(operator(_OPERATORS[case.variant]), *args)


def fbgemm_skip(case: Case) -> str | None:
    if case.dtype == torch.float64:
        return "FBGEMM has no float64 calibration"
    return why_unavailable(case.device, _OPERATORS[case.variant])
