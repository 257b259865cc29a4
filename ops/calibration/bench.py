"""Benchmark inputs, their byte and FLOP counts, and the check of a result."""

import math
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case
from ops.calibration import reference

POSITIVE_WEIGHT = 0.4
IN_USE_AFTER = 10
CTR_WEIGHT = 0.9995
# The chance of each segment length, from 0.
LENGTH_ODDS = (0.48, 0.48, 0.03, 0.01)
# Two correct `exp`s may put a probability this near an edge in different bins.
EDGE_SLACK = 1e-6
PREDICTION_ULPS = 2
# For float64 the steps after `exp` have no spare precision, and three of them magnify its last place.
FLOAT64_ULPS = 8


def inputs(case: Case) -> tuple[Any, ...]:
    """Probabilities spread evenly over all bins, in random order. A tenth of the bins are too thin to use."""
    count, bins, segments = (case.shape[field] for field in ("num_logits", "num_bins", "num_segments"))
    if bins < 1:
        raise ValueError("num_bins must be at least 1")
    random = torch.Generator(case.device).manual_seed(case.seed)

    def uniform(size: int) -> Tensor:
        return torch.rand(size, generator=random, dtype=torch.float64, device=case.device)

    p = (torch.randperm(count, generator=random, device=case.device) + uniform(count)) / max(count, 1)
    logit = (torch.logit(p, eps=1e-9) - math.log(POSITIVE_WEIGHT)).to(case.dtype)
    entries = bins if case.variant == "plain" else (segments + 1) * bins
    examples = (uniform(entries) * 100).floor()
    tables = examples, (examples * uniform(entries)).round()
    if case.variant == "plain":
        return logit, *tables, POSITIVE_WEIGHT, 0.0, 1.0, IN_USE_AFTER, CTR_WEIGHT

    # Every seed shuffles the same lengths, so that segment_value keeps its size.
    steps = torch.tensor(LENGTH_ODDS[:-1], dtype=torch.float64, device=case.device).cumsum(0) * count
    lengths = torch.bucketize(
        torch.randperm(count, generator=random, device=case.device), steps.long(), right=True
    )
    values = (uniform(int(lengths.sum())) * (segments + 2)).long() - 1  # -1 and `segments` are out of range
    head = logit, values, lengths, segments, *tables
    if case.variant == "by_feature":
        return *head, bins, POSITIVE_WEIGHT, 0.0, 1.0, IN_USE_AFTER, CTR_WEIGHT
    # Uneven bins, as quantiles would give: each boundary strays by up to half a bin.
    boundaries = (torch.arange(1, bins, device=case.device) + uniform(bins - 1) - 0.5) / bins
    return *head, boundaries, POSITIVE_WEIGHT, IN_USE_AFTER, CTR_WEIGHT


def bytes_moved(case: Case) -> int:
    """Every logit, length and result once, and the segment values and table entries that are read."""
    count, bins = case.shape["num_logits"], case.shape["num_bins"]
    entries = bins if case.variant == "plain" else (case.shape["num_segments"] + 1) * bins
    moved = count * (2 * case.dtype.itemsize + 8) + 16 * min(entries, count)
    if case.variant != "plain":
        moved += 8 * count + 8 * round(count * LENGTH_ODDS[1])
    if case.variant == "generic":
        moved += 8 * min(bins - 1, count)
    return int(moved)


def flops(case: Case) -> int:
    """By the definition, with `exp` as one: 5 for the probability, 2 for its bin and 4 to blend."""
    return int(11 * case.shape["num_logits"])


def check(got: Any, want: tuple[Tensor, Tensor], args: tuple[Any, ...]) -> str | dict[str, float]:
    """Returns what is wrong, or the largest error of a prediction.

    Bin ids must be the reference's, or a neighbour where the probability lies on the edge between the two.
    Predictions must be within a few units in the last place of what the bin that was chosen gives.
    """
    described = [(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in want]
    if not isinstance(got, tuple | list) or described != [(tuple(t.shape), t.dtype, t.device) for t in got]:
        return f"the result must be a prediction and bin ids like {described}"
    (prediction, ids), (expected, expected_ids) = got, want

    if (moved := (ids != expected_ids).nonzero().flatten()).numel():
        allowed, there = _across_an_edge(args, moved, ids[moved], expected_ids[moved])
        if not allowed.all():
            at = int(moved[~allowed][0])
            return f"bin id {at} is {int(ids[at])}, expected {int(expected_ids[at])}"
        expected = expected.flatten().index_put((moved,), there)

    prediction, expected = prediction.flatten(), expected.flatten()
    ulps = FLOAT64_ULPS if expected.dtype == torch.float64 else PREDICTION_ULPS
    size = expected.abs()
    ulp = torch.nextafter(size, torch.full_like(size, math.inf)) - size
    same = (prediction == expected) | (prediction.isnan() & expected.isnan())
    error = (prediction - expected).abs().masked_fill_(same, 0)
    if (bad := ~(same | (error <= ulps * ulp))).any():
        at = int(bad.nonzero()[0])
        return (
            f"prediction {at} is {float(prediction[at]):.17g}, expected {float(expected[at]):.17g} "
            f"within {ulps} units in the last place"
        )
    return {"max_error": float(error.max()) if error.numel() else 0.0}


def _across_an_edge(
    args: tuple[Any, ...], where: Tensor, ids: Tensor, expected: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether each of these logits may have the bin that it was given, and its prediction in that bin."""
    logit = args[0].flatten()[where]
    in_use_after, weight = args[-2:]
    plain = len(args) == 8
    examples, positives = args[1:3] if plain else args[4:6]
    if isinstance(args[6], Tensor):
        edges, positive_weight = args[6].cpu(), args[7]
    else:
        positive_weight, lower, upper = args[-5:-2]
        bins = examples.numel() if plain else args[6]
        edges = torch.arange(1, bins, dtype=torch.float64) * ((upper - lower) / bins)

    bins, ids, expected = edges.numel() + 1, ids.cpu(), expected.cpu()
    p = reference.probability(logit, positive_weight)
    lowest, highest = (
        torch.bucketize(torch.from_numpy(p + slack), edges) for slack in (-EDGE_SLACK, EDGE_SLACK)
    )
    local = ids - expected // bins * bins
    allowed = (lowest <= local) & (local <= highest) & ~torch.from_numpy(p).isnan()
    safe = torch.where(allowed, ids, expected).numpy()
    there, _ = reference.finish(logit, p, safe, examples, positives, in_use_after, weight)
    return allowed.to(where.device), there
