"""Whether one tensor is close enough to the right one."""

import math
from dataclasses import dataclass

import torch

# Four units in the last place for the 16-bit formats. The wider ones also allow for sums of thousands of
# terms in any order, which the 16-bit formats do in float32.
RTOL = {torch.bfloat16: 4 * 2.0**-7, torch.float16: 4 * 2.0**-10, torch.float32: 3e-5, torch.float64: 1e-12}
# Elements compared at once, which bounds the memory for their float64 copies.
CHUNK = 1 << 22
# The scale of an output is judged from this many of its elements.
SAMPLE = 1 << 16
# Masks such as -1e4 and -1e9 say nothing about the size of the values beside them.
MASK_BELOW = -9900.0
# How far a few huge elements may lift the scale above the median, and a row's scale above the output's.
MOST_OVER_MEDIAN, MOST_ROW_FACTOR = 1000, 16


class Mismatch(Exception):
    """An impl's result is wrong."""


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |expected|`.

    With a `scale`, `atol` is at least `rtol` times that, or times the scale of the element's row if larger.
    """

    rtol: float
    atol: float
    scale: float = 0.0


def default_rtol(dtype: torch.dtype, terms: float) -> float:
    """A long sum's error grows with the root of `terms`, the input elements for each output element."""
    accumulator = torch.float64 if dtype == torch.float64 else torch.float32
    return max(RTOL.get(dtype, torch.finfo(dtype).eps), 2 * torch.finfo(accumulator).eps * math.sqrt(terms))


def scales_of(want: torch.Tensor) -> tuple[float, float]:
    """The typical magnitude and the mean one, of the elements that are finite and neither zero nor a mask."""
    flat = want.flatten()
    if len(flat) > SAMPLE:
        flat = flat[torch.arange(SAMPLE, device=flat.device) * 2_654_435_761 % len(flat)]
    sizes = _magnitudes(flat.double())
    if not len(sizes := sizes[sizes > 0]):
        return 0.0, 0.0
    mean = float(sizes.mean())
    return min(mean, MOST_OVER_MEDIAN * float(sizes.median())), mean


def excess(got: torch.Tensor, want: torch.Tensor, rtol: float) -> float:
    """The least `atol` with which the finite elements of `got` would pass."""
    pairs = zip(got.flatten().split(CHUNK), want.flatten().split(CHUNK), strict=True)
    over = (
        (a.double() - b).abs_().sub_(b.abs(), alpha=rtol).nan_to_num_(0, 0, 0) for a, b in pairs if len(a)
    )
    return max([0.0, *(float(chunk.max()) for chunk in over)])


def largest_error(name: str, got: torch.Tensor, want: torch.Tensor, tolerance: Tolerance) -> float:
    """Raises `Mismatch` about the element that is furthest out of tolerance, if any is."""
    width = got.shape[-1] if got.ndim > 1 and 0 < got.shape[-1] <= CHUNK else 1
    step = CHUNK // width * width
    largest, wrong, worst, worst_at, limit = 0.0, 0, -1.0, 0, 0.0
    got_flat, want_flat = got.flatten(), want.flatten()
    for start in range(0, got.numel(), step):
        ours, theirs = got_flat[start : start + step], want_flat[start : start + step]
        # Rounding the right value is right too, also where that overflows or underflows.
        same = (ours == theirs.to(ours.dtype)) | (ours.isnan() & theirs.isnan())
        exact = theirs.double()
        error = (ours.double() - exact).abs_()
        allowed = _allowed(exact.view(-1, width), tolerance).flatten()
        bad = ~same if tolerance == Tolerance(0, 0) else ~(same | (error <= allowed))
        largest = max(largest, float(error.nan_to_num(0, 0).max()))
        if bad.any():
            wrong += int(bad.sum())
            times = (error / allowed.clamp(min=1e-300)).nan_to_num_(math.inf, math.inf).masked_fill_(~bad, -1)
            if float(times[at := int(times.argmax())]) > worst:
                worst, worst_at, limit = float(times[at]), start + at, float(allowed[at])
    if not wrong:
        return largest

    index = [int(i) for i in torch.unravel_index(torch.tensor(worst_at), got.shape)] if got.ndim else ""
    value, expected = (_show(flat[worst_at].item()) for flat in (got_flat, want_flat))
    raise Mismatch(
        f"{name}{index} is {value}, expected {expected} with tolerance {limit:.3g} "
        f"(rtol {tolerance.rtol:.3g}); {wrong:,} of {got.numel():,} elements are wrong"
    )


def _allowed(rows: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    relative, scale = rows.abs().mul_(tolerance.rtol).nan_to_num_(0, 0), tolerance.scale
    if not scale or rows.shape[1] == 1:
        return relative.add_(max(tolerance.atol, tolerance.rtol * scale))
    row_scales = _magnitudes(rows).mean(1, keepdim=True).clamp_(scale, MOST_ROW_FACTOR * scale)
    return relative.add_(row_scales.mul_(tolerance.rtol).clamp_(min=tolerance.atol))


def _magnitudes(values: torch.Tensor) -> torch.Tensor:
    finite = values.nan_to_num(0, 0, 0)
    if finite.numel() and (lowest := float(finite.min())) < MASK_BELOW:
        masked = finite < 0.99 * lowest
        if finite.masked_fill(masked, 0).any():
            finite.masked_fill_(masked, 0)
    return finite.abs_()


def _show(value: float) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
