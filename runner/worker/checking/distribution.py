"""Whether an impl with a generator of its own draws from the distribution that the reference does."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from runner.worker.checking.closeness import Mismatch, scale_of

DRAWS = 6
MOST_ELEMENTS = 1 << 18
# The chance that one test refuses a right impl, where its elements are independent.
FALSE_ALARM = 1e-7
# With fewer elements, hardly any distribution can be told from another.
ENOUGH_ELEMENTS = 256


def sampled(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    return flat[:: len(flat) // MOST_ELEMENTS + 1].double()


def compare(name: str, got: Tensor, draws: Sequence[Tensor], rtol: float) -> None:
    """Kolmogorov-Smirnov tests of the values, and of how far each is from where that element usually is.

    `draws` are the reference's results under other seeds, `sampled`. Their distances from each other show
    how far the test may be trusted where elements are drawn together, as a channel's are.
    """
    if not got.numel():
        return
    ours, others = sampled(got), draws[DRAWS // 2 :]
    usual, rounding = torch.stack(list(draws[: DRAWS // 2])).mean(0), 2 * rtol * scale_of(draws[0])
    limit = math.sqrt(-math.log(FALSE_ALARM / 2) / len(ours))
    for what, centre in (("values", torch.zeros_like(usual)), ("deviations", usual)):
        theirs = [draw - centre for draw in others]
        natural = max(_distance(a, b, rounding) for a, b in itertools.combinations(theirs, 2))
        distance = min(_distance(ours - centre, one, rounding) for one in theirs)
        if distance > max(limit, 3 * natural) or (ours.isnan().any() and not usual.isnan().any()):
            raise Mismatch(
                f"{name} has another distribution than the reference's: the Kolmogorov-Smirnov distance "
                f"of its {what} is {distance:.3f}, and the limit is {max(limit, 3 * natural):.3f}"
            )


def _distance(a: Tensor, b: Tensor, rounding: float) -> float:
    """The largest gap between the two cumulative distributions, where values within `rounding` are equal."""
    a, b = a.nan_to_num().sort().values, b.nan_to_num().sort().values
    ranks = torch.arange(1, len(a) + 1, device=a.device)
    gaps = (ranks - torch.searchsorted(y, x + rounding, right=True) for x, y in ((a, b), (b, a)))
    return max(float(gap.max()) for gap in gaps) / len(a)
