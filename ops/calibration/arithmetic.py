"""The arguments and the arithmetic that the CPU and CUDA kernels share."""

from typing import Any, NamedTuple, TypeAlias

import torch
from numba import float64, int32, int64, uint32, uint64

from ops.backend.codegen.floats import bits_of, ceil_within, exp, fma, inverse_of_one_plus, narrow, widen
from ops.backend.layout import Pointer, helper, record

# What a kernel is specialised on: the variant, and the dtypes of the logits, lengths and segment values.
Form: TypeAlias = tuple[str, torch.dtype, torch.dtype, torch.dtype]
# The fields of `Problem` from `num_segments` on, which do not change from batch to batch.
Settings: TypeAlias = tuple[Any, ...]


class Problem(NamedTuple):
    prediction: Pointer
    bin_ids: Pointer
    logit: Pointer
    examples: Pointer
    positives: Pointer
    values: Pointer
    lengths: Pointer
    boundaries: Pointer
    num_values: int
    logits: int
    num_segments: int
    num_bins: int
    shift: float  # ln(positive_weight)
    step: float
    per_step: float  # 1 / step
    in_use_after: float
    weight: float


def problem_type(logit: torch.dtype, lengths: torch.dtype, values: torch.dtype) -> Any:
    doubles = dict.fromkeys(("examples", "positives", "boundaries"), torch.float64)
    return record(
        Problem, logit=logit, prediction=logit, bin_ids=torch.int64, lengths=lengths, values=values, **doubles
    )


@helper
def shifted(task: Problem, logit: Any) -> Any:
    """The logit plus the shift, rounded to the logit's dtype. It is float32 for all but float64 logits."""
    return widen(narrow(float64(widen(logit)) + task.shift, task.logit))


@helper
def probability(task: Problem, logit: Any) -> Any:
    return inverse_of_one_plus(exp(-shifted(task, logit)))


@helper
def uniform_bin(task: Problem, p: float) -> Any:
    """`ceil(p / step) - 1`, clamped to the histogram; 0 for NaN."""
    # One correction by the exact remainder makes the product the correctly rounded quotient.
    estimate = p * task.per_step
    quotient = fma(fma(-estimate, task.step, p), task.per_step, estimate)
    return int32(ceil_within(quotient, task.num_bins) - 1)


@helper
def cell_of(p: float, cells: int) -> Any:
    """The cell of a search guide that holds `p`; 0 for NaN.

    A guide splits [0, 1] into equal cells and gives, for each, the number of boundaries in lower cells. The
    mapping never descends, so a search need only look at the boundaries in the cell of `p`.
    """
    scaled, last = p * float64(cells), float64(cells - 1)
    scaled = scaled if scaled > 0.0 else 0.0
    return int32(scaled if scaled < last else last)


@helper
def owned_values(task: Problem, length: int) -> Any:
    """A length, with negative ones as 0 and huge ones cut down so that sums of them cannot overflow."""
    return uint32(min(max(int64(length), 0), task.num_values + 1))


@helper
def slot_of(task: Problem, value: int) -> Any:
    """The histogram of a logit whose only segment value is `value`."""
    return int32(value + 1) if uint64(int64(value)) < uint64(task.num_segments) else int32(0)


@helper
def weighted_rate(task: Problem, examples: float, positives: float) -> Any:
    """A bin's share of the prediction. Negative zero marks a bin with too few examples to be used."""
    rate = positives / examples * task.weight
    rate = rate if rate != 0.0 else 0.0
    return rate if examples > task.in_use_after else -0.0


@helper
def predict(task: Problem, p: float, rate: float) -> Any:
    unused = bits_of(rate) == bits_of(-0.0)
    return narrow(p if unused else fma(p, 1.0 - task.weight, rate), task.prediction)
