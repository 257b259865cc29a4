"""The public functions and their argument checks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.checks import FLOATS, INDICES, dense, integer, kernels_for, real
from ops.backend.runtime.plans import MOST_BATCHES, CallPlan, allocator, planned

_DOUBLE = (torch.float64,)
# Kernels index tables and segment values with 32 bits.
_MOST_ENTRIES = 2**31 - 2
# The logits, segment values and lengths, whose sizes change from batch to batch.
_BATCHED = (0, 3, 4)
# The arguments, in the order in which `_plan` takes them.
_TENSORS = (
    "logit", "bin_num_examples", "bin_num_positives", "segment_value", "segment_lengths", "bin_boundaries"
)  # fmt: skip
_REALS = "positive_weight", "bin_ctr_in_use_after", "bin_ctr_weight_value", "lower_bound", "upper_bound"
_COUNTS = ("num_segments", 0), ("num_bins", 1)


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
    return (_plain_with_gradient if getattr(logit, "requires_grad", False) else _plain)(
        (logit, bin_num_examples, bin_num_positives),
        (positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value, lower_bound, upper_bound),
    )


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
    return (_by_feature_with_gradient if getattr(logit, "requires_grad", False) else _by_feature)(
        (logit, bin_num_examples, bin_num_positives, segment_value, segment_lengths),
        (positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value, lower_bound, upper_bound,
         num_segments, num_bins),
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
    return (_generic_with_gradient if getattr(logit, "requires_grad", False) else _generic)(
        (logit, bin_num_examples, bin_num_positives, segment_value, segment_lengths, bin_boundaries),
        (positive_weight, bin_ctr_in_use_after, bin_ctr_weight_value, 0.0, 1.0, num_segments),
    )


def _plan(
    variant: str,
    tensors: tuple[Tensor, ...],
    positive_weight: float,
    in_use_after: int,
    weight: float,
    lower_bound: float,
    upper_bound: float,
    num_segments: int = 0,
    num_bins: int = 0,
) -> CallPlan[tuple[Tensor, Tensor]]:
    logit = dense("logit", tensors[0], FLOATS)
    device, flat = logit.device, logit.ndim == 1
    kernels = kernels_for("ops.calibration", device)
    entries = _table_entries(tensors[1], tensors[2], device)

    if variant == "plain":
        form, num_bins = (variant, logit.dtype, torch.int64, torch.int64), entries
    else:
        values = dense("segment_value", tensors[3], INDICES, device)
        form = (
            variant,
            logit.dtype,
            dense("segment_lengths", tensors[4], INDICES, device).dtype,
            values.dtype,
        )
        if variant == "generic":
            bins = "(len(bin_boundaries) + 1)"
            num_bins = dense("bin_boundaries", tensors[5], _DOUBLE, device).numel() + 1
        else:
            bins, num_bins = "num_bins", integer("num_bins", num_bins, 1)
        num_segments = integer("num_segments", num_segments, 0)
        if entries != (num_segments + 1) * num_bins:
            raise ValueError(
                f"bin_num_examples has {entries} entries, but needs "
                f"(num_segments + 1) * {bins} = {num_segments + 1} * {num_bins}"
            )

    shift, step = _shift(positive_weight), _width(lower_bound, upper_bound) / num_bins
    after, weight = real("bin_ctr_in_use_after", in_use_after), real("bin_ctr_weight_value", weight)
    settings = num_segments, num_bins, shift, step, 1.0 / step, after, weight
    launcher = functools.lru_cache(MOST_BATCHES)(functools.partial(kernels.launcher, form, device, settings))
    empty, dtype, int64 = allocator(device), logit.dtype, torch.int64

    def run(
        logit: Tensor,
        examples: Tensor,
        positives: Tensor,
        values: Any = None,
        lengths: Any = None,
        boundaries: Any = None,
    ) -> tuple[Tensor, Tensor]:
        count, num_values, values_at, lengths_at = logit.numel(), 0, 0, 0
        if values is not None:
            num_values, values_at, lengths_at = values.numel(), values.data_ptr(), lengths.data_ptr()
            if lengths.numel() != count:
                raise ValueError(f"segment_lengths has {lengths.numel()} entries for {count} logits")
            if num_values > _MOST_ENTRIES:
                raise ValueError(f"segment_value may have at most {_MOST_ENTRIES} entries, not {num_values}")
        prediction = empty((count,), (1,), dtype) if flat else torch.empty_like(logit)
        bin_ids = empty((count,), (1,), int64)
        if count:
            launcher(count)(
                prediction.data_ptr(), bin_ids.data_ptr(), logit.data_ptr(),
                examples.data_ptr(), positives.data_ptr(),
                values_at, lengths_at, 0 if boundaries is None else boundaries.data_ptr(), num_values,
            )  # fmt: skip
        return prediction, bin_ids

    return run


def _traced(variant: str, tensors: tuple[Tensor, ...], *scalars: Any) -> tuple[Tensor, Tensor]:
    """Checks what the operator's schema needs. The rest is checked when the graph runs."""
    prediction, bin_ids = torch.ops.opsweep.calibrate(
        variant,
        [dense(name, tensor, None, traceable=True) for name, tensor in zip(_TENSORS, tensors, strict=False)],
        [real(name, value) for name, value in zip(_REALS, scalars, strict=False)],
        [integer(name, value, least) for (name, least), value in zip(_COUNTS, scalars[5:], strict=False)],
    )
    return prediction, bin_ids


_plain, _by_feature, _generic = (
    planned(functools.partial(_plan, variant), _BATCHED, traced=functools.partial(_traced, variant))
    for variant in ("plain", "by_feature", "generic")
)


def _with_gradient(
    run: Callable[..., tuple[Tensor, Tensor]], tensors: tuple[Tensor, ...], scalars: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    """Within a bin, the prediction follows the probability alone. The values are the kernel's."""
    (logit, examples, *_), (positive_weight, in_use_after, weight, *_) = tensors, scalars
    prediction, bin_ids = run((logit.detach(), *tensors[1:]), scalars)
    if not torch.is_grad_enabled():
        return prediction, bin_ids
    p = torch.sigmoid(logit + _shift(positive_weight))
    is_used = (examples.flatten()[bin_ids] > in_use_after).view(logit.shape)
    return prediction + torch.where(is_used, (p - p.detach()) * (1 - weight), p - p.detach()), bin_ids


_plain_with_gradient, _by_feature_with_gradient, _generic_with_gradient = (
    functools.partial(_with_gradient, run) for run in (_plain, _by_feature, _generic)
)


def _table_entries(examples: Tensor, positives: Tensor, device: torch.device) -> int:
    entries = dense("bin_num_examples", examples, _DOUBLE, device).numel()
    if not 0 < entries <= _MOST_ENTRIES:
        raise ValueError(f"bin_num_examples must have 1 to {_MOST_ENTRIES} entries, not {entries}")
    if dense("bin_num_positives", positives, _DOUBLE, device).numel() != entries:
        raise ValueError(
            f"bin_num_positives has {positives.numel()} entries, but bin_num_examples has {entries}"
        )
    return entries


def _shift(positive_weight: float) -> float:
    if real("positive_weight", positive_weight) < 0:
        raise ValueError(f"positive_weight must not be negative, and is {positive_weight}")
    return math.log(positive_weight) if positive_weight else -math.inf


def _width(lower_bound: float, upper_bound: float) -> float:
    width = real("upper_bound", upper_bound) - real("lower_bound", lower_bound)
    if not 1e-290 < width < 1e290:
        raise ValueError(
            f"upper_bound ({upper_bound}) must exceed lower_bound ({lower_bound}) by a finite amount"
        )
    return width
