"""The public functions and their argument checks."""

import math

import torch
from torch import Tensor

from ops.backend.checks import FLOATS, INDICES, dense, integer, kernels_for, real

_DOUBLE = (torch.float64,)
# Kernels index tables and segment values with 32 bits.
_MOST_ENTRIES = 2**31 - 2


def histogram_binning_calibration(
    logit: Tensor,
    bin_num_examples: Tensor,
    bin_num_positives: Tensor,
    positive_weight: float,
    lower_bound: float = 0.0,
    upper_bound: float = 1.0,
    bin_ctr_in_use_after: int = 0,
    bin_ctr_weight_value: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Pulls each logit's probability towards the positive rate of its bin.

    The probability is `p = sigmoid(logit + ln(positive_weight))`, and its bin `ceil(p / step) - 1`, clamped
    to the histogram, with `step = (upper_bound - lower_bound) / len(bin_num_examples)`. A bin with more than
    `bin_ctr_in_use_after` examples gives `rate * w + p * (1 - w)`, where `w` is `bin_ctr_weight_value`; any
    other gives `p`.

    Returns the predictions, in the shape and dtype of `logit`, and the int64 bin ids, flat.
    """
    return _calibrate(
        logit, bin_num_examples, bin_num_positives,
        positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value,
        None, None, _width(lower_bound, upper_bound), None,
    )  # fmt: skip


def histogram_binning_calibration_by_feature(
    logit: Tensor,
    segment_value: Tensor,
    segment_lengths: Tensor,
    num_segments: int,
    bin_num_examples: Tensor,
    bin_num_positives: Tensor,
    num_bins: int,
    positive_weight: float,
    lower_bound: float = 0.0,
    upper_bound: float = 1.0,
    bin_ctr_in_use_after: int = 0,
    bin_ctr_weight_value: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Like `histogram_binning_calibration`, with `num_segments + 1` histograms end to end in the tables.

    Logit `i` owns the next `segment_lengths[i]` entries of `segment_value`. If it owns exactly one, `v`, and
    `0 <= v < num_segments`, it uses histogram `v + 1`. Otherwise it uses histogram 0.
    """
    return _calibrate(
        logit, bin_num_examples, bin_num_positives,
        positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value,
        (segment_value, segment_lengths, num_segments),
        integer("num_bins", num_bins, 1), _width(lower_bound, upper_bound), None,
    )  # fmt: skip


def generic_histogram_binning_calibration_by_feature(
    logit: Tensor,
    segment_value: Tensor,
    segment_lengths: Tensor,
    num_segments: int,
    bin_num_examples: Tensor,
    bin_num_positives: Tensor,
    bin_boundaries: Tensor,
    positive_weight: float,
    bin_ctr_in_use_after: int = 0,
    bin_ctr_weight_value: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Like `histogram_binning_calibration_by_feature`, with bins of any widths.

    A probability's bin is the number of `bin_boundaries` below it. They must ascend; if they do not, the bin
    is an arbitrary one of the right histogram.
    """
    return _calibrate(
        logit, bin_num_examples, bin_num_positives,
        positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value,
        (segment_value, segment_lengths, num_segments), None, None, bin_boundaries,
    )  # fmt: skip


def _width(lower_bound: float, upper_bound: float) -> float:
    width = real("upper_bound", upper_bound) - real("lower_bound", lower_bound)
    if not 1e-290 < width < 1e290:
        raise ValueError(
            f"upper_bound ({upper_bound}) must exceed lower_bound ({lower_bound}) by a finite amount"
        )
    return width


def _calibrate(
    logit: Tensor,
    examples: Tensor,
    positives: Tensor,
    positive_weight: float,
    in_use_after: int,
    weight: float,
    segments: tuple[Tensor, Tensor, int] | None,
    num_bins: int | None,
    width: float | None,
    boundaries: Tensor | None,
) -> tuple[Tensor, Tensor]:
    logit = dense("logit", logit, FLOATS)
    device, count = logit.device, logit.numel()
    kernels = kernels_for("ops.calibration", device)
    examples = dense("bin_num_examples", examples, _DOUBLE, device)
    positives = dense("bin_num_positives", positives, _DOUBLE, device)
    entries = examples.numel()
    if not 0 < entries <= _MOST_ENTRIES:
        raise ValueError(f"bin_num_examples must have 1 to {_MOST_ENTRIES} entries, not {entries}")
    if positives.numel() != entries:
        raise ValueError(
            f"bin_num_positives has {positives.numel()} entries, but bin_num_examples has {entries}"
        )
    positive_weight = real("positive_weight", positive_weight)
    if positive_weight < 0:
        raise ValueError(f"positive_weight must not be negative, and is {positive_weight}")
    in_use_after_examples = real("bin_ctr_in_use_after", in_use_after)
    weight = real("bin_ctr_weight_value", weight)

    if width is None:
        boundaries = dense("bin_boundaries", boundaries, _DOUBLE, device)  # type: ignore[arg-type]
        num_bins, boundaries_at, step = boundaries.numel() + 1, boundaries.data_ptr(), 1.0
    else:
        num_bins = num_bins or entries
        boundaries_at, step = 0, width / num_bins

    if segments is None:
        form = ("plain", logit.dtype, torch.int64, torch.int64)
        lengths_at = values_at = num_values = num_segments = 0
    else:
        values = dense("segment_value", segments[0], INDICES, device)
        lengths = dense("segment_lengths", segments[1], INDICES, device)
        num_values, num_segments = values.numel(), integer("num_segments", segments[2], 0)
        if lengths.numel() != count:
            raise ValueError(f"segment_lengths has {lengths.numel()} entries for {count} logits")
        if num_values > _MOST_ENTRIES:
            raise ValueError(f"segment_value may have at most {_MOST_ENTRIES} entries, not {num_values}")
        if entries != (num_segments + 1) * num_bins:
            bins = "num_bins" if width else "(len(bin_boundaries) + 1)"
            raise ValueError(
                f"bin_num_examples has {entries} entries, but needs "
                f"(num_segments + 1) * {bins} = {num_segments + 1} * {num_bins}"
            )
        form = ("by_feature" if width else "generic", logit.dtype, lengths.dtype, values.dtype)
        lengths_at, values_at = lengths.data_ptr(), values.data_ptr()

    prediction = torch.empty_like(logit)
    bin_ids = torch.empty(count, dtype=torch.int64, device=device)
    if count:
        shift = math.log(positive_weight) if positive_weight else -math.inf
        # The fields of `Problem`, as a plain tuple: a small call has no microsecond to spare.
        problem = (
            logit.data_ptr(), prediction.data_ptr(), bin_ids.data_ptr(),
            examples.data_ptr(), positives.data_ptr(), lengths_at, values_at, boundaries_at,
            count, num_values, num_segments, num_bins,
            shift, step, 1.0 / step, in_use_after_examples, weight,
        )  # fmt: skip
        kernels.calibrate(form, problem, count, device)
    return prediction, bin_ids
