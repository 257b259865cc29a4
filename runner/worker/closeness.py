"""Whether one tensor is close enough to the right one."""

import math
from dataclasses import dataclass

import torch

# Four units in the last place for the 16-bit formats. The wider ones also allow for sums of thousands of
# terms in any order, which the 16-bit formats do in float32.
RTOL = {torch.bfloat16: 4 * 2.0**-7, torch.float16: 4 * 2.0**-10, torch.float32: 3e-5, torch.float64: 1e-12}
# Elements compared at once, which bounds the memory for their float64 copies.
CHUNK = 1 << 22


class Mismatch(Exception):
    """An impl's result is wrong."""


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |expected|`."""

    rtol: float
    atol: float


def default_rtol(dtype: torch.dtype, terms: float) -> float:
    """A long sum's error grows with the root of `terms`, the input elements for each output element."""
    accumulator = torch.float64 if dtype == torch.float64 else torch.float32
    return max(RTOL.get(dtype, torch.finfo(dtype).eps), 2 * torch.finfo(accumulator).eps * math.sqrt(terms))


def scale_of(want: torch.Tensor) -> float:
    """The mean magnitude of the finite elements that are not zero."""
    total = count = 0.0
    for chunk in want.flatten().split(CHUNK):
        size = chunk.double().abs().nan_to_num_(0, 0, 0)
        total, count = total + float(size.sum()), count + int(size.count_nonzero())
    return total / max(count, 1)


def largest_error(name: str, got: torch.Tensor, want: torch.Tensor, tolerance: Tolerance) -> float:
    """Raises `Mismatch` about the element that is furthest out of tolerance, if any is."""
    largest, wrong, worst, worst_at = 0.0, 0, -1.0, 0
    got_flat, want_flat = got.flatten(), want.flatten()
    for start in range(0, got.numel(), CHUNK):
        ours, theirs = got_flat[start : start + CHUNK], want_flat[start : start + CHUNK]
        # Rounding the right value is right too, also where that overflows or underflows.
        same = (ours == theirs.to(ours.dtype)) | (ours.isnan() & theirs.isnan())
        exact = theirs.double()
        error = (ours.double() - exact).abs_()
        allowed = exact.abs().mul_(tolerance.rtol).nan_to_num_(0, 0).add_(tolerance.atol)
        bad = ~same if tolerance == Tolerance(0, 0) else ~(same | (error <= allowed))
        largest = max(largest, float(error.nan_to_num(0, 0).max()))
        if bad.any():
            excess = (
                (error / allowed.clamp(min=1e-300)).nan_to_num_(math.inf, math.inf).masked_fill_(~bad, -1)
            )
            wrong += int(bad.sum())
            if float(excess.max()) > worst:
                worst, worst_at = float(excess.max()), start + int(excess.argmax())
    if not wrong:
        return largest

    index = [int(i) for i in torch.unravel_index(torch.tensor(worst_at), got.shape)] if got.ndim else ""
    value, expected = (_show(flat[worst_at].item()) for flat in (got_flat, want_flat))
    limit = tolerance.atol + tolerance.rtol * abs(float(want_flat[worst_at]))
    limit = limit if math.isfinite(limit) else 0
    raise Mismatch(
        f"{name}{index} is {value}, expected {expected} with tolerance {limit:.3g} (rtol "
        f"{tolerance.rtol:.3g}, atol {tolerance.atol:.3g}); {wrong:,} of {got.numel():,} elements are wrong"
    )


def _show(value: float) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
