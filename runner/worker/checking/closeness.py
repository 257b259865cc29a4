"""Whether one tensor is close enough to the right one. docs/checking.md gives the rule and its reasons."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# Four units in the last place for the 16-bit formats. The wider ones also allow for sums of thousands of
# terms in any order, which the 16-bit formats do in float32.
RTOL = {torch.bfloat16: 2.0**-5, torch.float16: 2.0**-8, torch.float32: 3e-5, torch.float64: 1e-12}
# How far all of a 16-bit result may lean one way: two roundings of a factor in bfloat16.
BIAS = 2.0**-7
# Elements compared at once, which bounds the memory for their float64 copies.
CHUNK = 1 << 22
# With no more elements than this, copying a GPU's tensor to the host costs less than the launches would.
FEW = 1 << 12
# The scale of an output is judged from this many of its elements.
SAMPLE = 1 << 16
# Masks such as -1e4 and -1e9 say nothing about the size of the values beside them.
MASK_BELOW = -9900.0
# How far a few huge elements may lift the scale above the median.
MOST_OVER_MEDIAN = 1000
# An impl's errors may be this many times as large as natural ones, and this many times as common.
LARGER, COMMONER, A_FEW = 4, 4, 8
# Rounding in bfloat16 may move a quantised code by this share of the largest code.
CODE_SHIFT, MOST_CODE = 1 / 16, 255
# Errors are counted in bins, two to each power of two, over the whole range of float64.
_ORIGIN, _BINS = 2150, 4200


class Mismatch(Exception):
    """An impl's result is wrong."""


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |expected|`, and all together by the share `bias`."""

    rtol: float
    atol: float
    bias: float = math.inf


@dataclass
class Errors:
    """How one tensor differs from the right one."""

    largest: float = 0.0
    beyond: int = 0  # how many elements are out of tolerance
    worst: float = 0.0  # by how much the worst is
    worst_at: int = 0
    counts: Tensor = field(default_factory=lambda: torch.zeros(_BINS, dtype=torch.int64, device="cpu"))
    # Sums over the finite elements.
    outward: float = 0.0  # of the errors away from zero
    upward: float = 0.0
    squares: float = 0.0
    size: float = 0.0  # of the expected magnitudes
    size_squares: float = 0.0

    def at_least(self) -> Tensor:
        """For each bin, how many elements are out of tolerance by that much or more."""
        return self.counts.flip(0).cumsum(0).flip(0)


def summed_terms(inputs: Sequence[Sequence[int]], output: Sequence[int]) -> float:
    """About how many terms each output element adds up, going by the shapes alone.

    A reduction uses each element once. A product of two inputs uses each many times, and sums over the axes
    that the output lacks.
    """
    largest, second, *_ = *sorted(inputs, key=math.prod, reverse=True), [0], [0]
    count, lacking = max(math.prod(output), 1), Counter(largest) - Counter(output)
    in_a_product = math.sqrt(math.prod(largest) * math.prod(second) / count)
    return max(math.prod(largest) / count, min(math.prod(lacking.elements()), in_a_product))


def default_rtol(dtype: torch.dtype, terms: float = 1) -> float:
    """A long sum's error grows with the root of its number of `terms`."""
    accumulator = torch.float64 if dtype == torch.float64 else torch.float32
    return max(RTOL.get(dtype, torch.finfo(dtype).eps), 2 * torch.finfo(accumulator).eps * math.sqrt(terms))


def where_quickest(tensor: Tensor) -> Tensor:
    """The same values, on the device that will go through them soonest."""
    return tensor.cpu() if tensor.numel() <= FEW else tensor


def scale_of(want: Tensor, most_over_median: float = MOST_OVER_MEDIAN) -> float:
    """The typical magnitude of the elements that are finite, and neither zero nor a mask."""
    flat = where_quickest(want).flatten()
    if len(flat) > SAMPLE:
        flat = flat[torch.arange(SAMPLE, device=flat.device) * 2_654_435_761 % len(flat)]
    values = flat.double().nan_to_num(0, 0, 0)
    if len(values := values[values != 0]) and (lowest := float(values.min())) < MASK_BELOW:
        values = others if len(others := values[values >= 0.99 * lowest]) else values
    if not len(sizes := values.abs_()):
        return 0.0
    largest = sizes.max()  # their sum may overflow
    return min(float((sizes / largest).mean() * largest), most_over_median * float(sizes.median()))


def errors_of(got: Tensor, want: Tensor, rtol: float, atol: float) -> Errors:
    found, got_flat, want_flat = Errors(), where_quickest(got).flatten(), where_quickest(want).flatten()
    for start in range(0, got.numel(), CHUNK):
        ours, theirs = got_flat[start : start + CHUNK], want_flat[start : start + CHUNK]
        exact = theirs.double()
        signed = ours.double() - exact
        error, sizes = signed.abs(), exact.abs().nan_to_num_(0, 0)
        excess = torch.sub(error, sizes, alpha=rtol).sub_(atol)
        signed.nan_to_num_(0, 0, 0)
        sums = (
            signed.dot(exact.sign().nan_to_num_(0)),
            signed.sum(),
            signed.dot(signed),
            sizes.sum(),
            sizes.dot(sizes),
        )
        most, largest, *totals = torch.stack([excess.max(), signed.abs().max(), *sums]).tolist()
        found.largest = max(found.largest, largest)
        for name, total in zip(("outward", "upward", "squares", "size", "size_squares"), totals, strict=True):
            setattr(found, name, getattr(found, name) + total)
        if most <= 0 and (rtol or atol):
            continue

        # Rounding the right value is right too, also where that overflows or underflows.
        rounded = theirs.to(ours.dtype)
        ours, rounded = (ours.float(), rounded.float()) if ours.element_size() == 1 else (ours, rounded)
        is_close = excess <= 0
        if got.is_floating_point():  # and so is an overflow that lies within the tolerance
            may_overflow = sizes * (1 + rtol) + atol > torch.finfo(got.dtype).max
            is_close |= may_overflow & (ours == exact * math.inf)
        bad = ~((ours == rounded) | (ours.isnan() & theirs.isnan()) | (is_close & bool(rtol or atol)))
        if count := int(bad.sum()):
            excess.nan_to_num_(math.inf, math.inf).masked_fill_(~bad, -1)
            bins = excess[bad].log2_().mul_(2).floor_().add_(_ORIGIN).clamp_(0, _BINS - 1)
            found.counts += bins.long().bincount(minlength=_BINS).cpu()
            worst = float(excess[at := int(excess.argmax())])
            if worst > found.worst or not found.beyond:
                found.worst, found.worst_at = worst, start + at
            found.beyond += count
    return found


def compare(
    name: str, got: Tensor, want: Tensor, tolerance: Tolerance, natural: Callable[[], Sequence[Errors]]
) -> tuple[float, bool]:
    """Returns the largest error, and whether the result stands out from its natural errors.

    Those are the errors of some right answers, and are asked for only if the tolerance alone is not enough.
    """
    errors = errors_of(got, want, tolerance.rtol, tolerance.atol)
    if not errors.beyond and not _leans(errors, tolerance.bias, ()):
        return errors.largest, True

    samples, is_float = natural(), got.is_floating_point()
    usual = torch.stack([one.at_least() for one in (Errors(), *samples)]).amax(0)
    are_ties = not is_float and _are_indices(want, samples)
    if are_ties:
        usual = usual[:1].expand(_BINS)
    elif is_float:
        shift = round(2 * math.log2(LARGER))
        usual = torch.cat([usual[:1].expand(shift), usual[:-shift]])
    if errors.counts[-1] or (errors.at_least() > COMMONER * usual + A_FEW * (usual > 0)).any():
        raise Mismatch(_describe(name, got, want, tolerance, errors))
    if _leans(errors, tolerance.bias, samples):
        lean = errors.outward / errors.size
        raise Mismatch(f"{name} is {abs(lean):.1%} too {'large' if lean > 0 else 'small'} on average")
    if samples and not (
        is_float or are_ties
    ):  # rounding down, or towards zero, is off by one in many places too
        for total in ("outward", "upward"):
            allowed = LARGER * (math.sqrt(errors.squares) + max(abs(getattr(one, total)) for one in samples))
            if abs(getattr(errors, total)) > allowed:
                raise Mismatch(f"{_describe(name, got, want, tolerance, errors)}, mostly in one direction")
    return errors.largest, all(LARGER**2 * one.squares < errors.size_squares for one in samples)


def _are_indices(want: Tensor, samples: Sequence[Errors]) -> bool:
    """Those of ties naturally move further than rounding moves a code, and how far says nothing."""
    largest = max(float(part.double().abs().max()) for part in want.flatten().split(CHUNK))
    return any(one.largest > 1 + CODE_SHIFT * min(largest, MOST_CODE) for one in samples)


def _leans(errors: Errors, bias: float, samples: Sequence[Errors]) -> bool:
    """The errors of a few elements need not cancel, and nor need natural ones."""
    natural = (3 * max(abs(one.outward), math.sqrt(one.squares)) for one in samples)
    allowed = bias * (errors.size + math.sqrt(errors.size_squares) / 2) + max(natural, default=0)
    return errors.size > 0 and abs(errors.outward) > allowed


def _describe(name: str, got: Tensor, want: Tensor, tolerance: Tolerance, errors: Errors) -> str:
    at = errors.worst_at
    index = (
        [int(i) for i in torch.unravel_index(torch.tensor(at, device="cpu"), got.shape)] if got.ndim else ""
    )
    value, expected = (tensor.flatten()[at].item() for tensor in (got, want))
    limit = tolerance.atol + tolerance.rtol * (abs(expected) if math.isfinite(expected) else 0)
    shown = [f"{one:.9g}" if isinstance(one, float) else one for one in (value, expected)]
    return (
        f"{name}{index} is {shown[0]}, expected {shown[1]} with tolerance {limit:.3g} "
        f"(rtol {tolerance.rtol:.3g}); {errors.beyond:,} of {got.numel():,} elements are wrong"
    )
