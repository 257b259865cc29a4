"""How much a cost has changed between two sets of repeats. No single repeat decides it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

# The share of the repeats that is set aside at each end.
TRIMMED = 0.2
# The chance that a change of just the threshold is shown to be smaller.
MISSES = 0.05


class Estimate(NamedTuple):
    """Of the logarithm of the new cost over the old. There is no interval without repeats."""

    value: float
    low: float | None = None
    high: float | None = None


def location(costs: Sequence[float]) -> float:
    """A trimmed mean. Of two repeats it is the better one, since a disturbance only makes things worse."""
    ordered = sorted(costs)
    kept = ordered[:1] if len(costs) < 3 else ordered[(cut := max(1, int(TRIMMED * len(costs)))) : -cut]
    return sum(kept) / len(kept)


def estimate(before: Sequence[float], after: Sequence[float], alpha: float, paired: bool) -> Estimate:
    """Yuen's test. Noise alone takes the true change below `low` with the chance `alpha`."""
    if paired and len(before) == len(after) > 2:
        sides = [[new - old for old, new in zip(before, after, strict=True)]]
        value = location(sides[0])
    else:
        sides, value = [list(before), list(after)], location(after) - location(before)
    if min(map(len, sides)) < 2:
        return Estimate(value)
    shares = list(map(_variance_of_location, sides))
    variance = sum(share for share, _ in shares)
    freedom = max(1.0, round(variance**2 / (sum(share**2 / count for share, count in shares) or 1), 1))
    error = math.sqrt(variance)
    return Estimate(
        value, value - _quantile(freedom, alpha) * error, value + _quantile(freedom, MISSES) * error
    )


def spread(*sides: Sequence[float]) -> float:
    return math.sqrt(sum(_squares(side) / len(side) for side in sides))


def _variance_of_location(costs: list[float]) -> tuple[float, int]:
    """With its degrees of freedom. Fewer than five repeats are too few to leave any out of it."""
    ordered, cut = sorted(costs), int(TRIMMED * len(costs))
    winsorised = [ordered[cut]] * cut + ordered[cut : len(costs) - cut] + [ordered[-1 - cut]] * cut
    kept = len(costs) - 2 * cut
    return _squares(winsorised) / (kept * (kept - 1)), kept - 1


def _squares(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values)


@functools.cache
def _quantile(freedom: float, chance: float) -> float:
    from scipy import special  # it is slow to import, and runs without repeats do not need it

    return float(special.stdtrit(freedom, 1 - chance))
