"""Histogram binning calibration, with FBGEMM's names and arguments."""

from ops.calibration import registered  # noqa: F401
from ops.calibration.api import (
    generic_histogram_binning_calibration_by_feature,
    histogram_binning_calibration,
    histogram_binning_calibration_by_feature,
)
from ops.calibration.module import CalibrationError, HistogramBinningCalibration

__all__ = [
    "CalibrationError",
    "HistogramBinningCalibration",
    "generic_histogram_binning_calibration_by_feature",
    "histogram_binning_calibration",
    "histogram_binning_calibration_by_feature",
]
