"""Matches the rows of two runs, and judges each change against how much fresh workers differ."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scipy import special

from runner.core.errors import UsageError, unknown
from runner.core.rows import KEY, NOT_FAILED, Row, case_of, key_of
from runner.results.runs import METRICS, SEVERAL, Results
from runner.system import cpu, machine

# Without repeats nothing says how much runs differ, so only a change by this factor is called.
GROSS = 1.5
# The chance that noise alone makes any row slower, and the most that any one row may have of it.
FALSE_ALARMS, FALSE_ALARMS_EACH = 0.025, 0.01
# Controls that make a row's repeats differ this many times as much are moved by something that it is not.
UNFOLLOWED = 4


@dataclass(frozen=True)
class Change:
    old: Row | None
    new: Row | None
    verdict: str  # docs/results.md lists them
    gated: bool
    ratio: float | None = None  # the cost now over the cost before, less the drift
    low: float | None = None
    high: float | None = None
    drift: float | None = None  # the same ratio for the controls
    controls_ignored: bool = False

    @property
    def row(self) -> Row:
        return self.new or self.old or {}


@dataclass(frozen=True)
class Comparison:
    metric: str
    threshold: float
    changes: list[Change]
    warnings: list[str]
    failing_verdicts: tuple[str, ...]

    def fails(self, change: Change) -> bool:
        return change.gated and change.verdict in self.failing_verdicts


def compare(
    old: Results, new: Results, metric: str, threshold: float, impls: Sequence[str], fail_on_unsure: bool
) -> Comparison:
    before, after = _by_key(old), _by_key(new)
    for name in impls:
        if name not in (names := [row["impl"] for row in (*before.values(), *after.values())]):
            raise unknown("impl", name, names)

    def gated(row: Row) -> bool:
        return not impls or row["impl"] in impls

    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    costs = {
        key: (_log_costs(a, metric), _log_costs(b, metric))
        for key, (a, b) in pairs.items()
        if a and b and a["status"] == b["status"] == "ok" and _log_costs(a, metric) and _log_costs(b, metric)
    }
    if metric not in ("call_us", "peak_bytes"):
        _require_one_clock([(before[key], after[key]) for key in costs])
    # A speed-up is free of drift already, and memory has none.
    controls = [key for key in costs if not gated(after[key]) and metric not in ("speedup", "peak_bytes")]
    by_place: dict[tuple[str, ...], list[tuple[list[float], list[float]]]] = {}
    for key in controls:
        for place in _places(after[key]):
            by_place.setdefault(place, []).append(costs[key])
    alpha = min(FALSE_ALARMS_EACH, FALSE_ALARMS / max(1, sum(gated(after[key]) for key in costs)))

    changes = []
    for key, (a, b) in pairs.items():
        if a and b and key in costs:
            near = (
                next((by_place[place] for place in _places(b) if place in by_place), []) if gated(b) else []
            )
            changes.append(_judge(a, b, gated(b), costs[key], near, threshold, alpha, metric == "peak_bytes"))
        else:
            changes.append(Change(a, b, _unmatched(a, b), gated(b or a or {})))

    shared = [key for key in before.keys() & after.keys() if gated(after[key])]
    if not any(key in costs for key in shared) and not any(
        c.gated and c.old and c.new and c.verdict in ("failing", "lost", "fixed") for c in changes
    ):
        raise UsageError(f"nothing matched: {_why_not(before, after, bool(shared), metric)}")
    failing = ("slower", "failing", "lost", "vanished", *(["unsure"] if fail_on_unsure else []))
    return Comparison(metric, threshold, changes, _warnings(old, new, changes, metric), failing)


def _require_one_clock(pairs: list[tuple[Row, Row]]) -> None:
    for old, new in pairs:
        if len({*old["clock"].split(SEVERAL), *new["clock"].split(SEVERAL)} - {""}) > 1:
            raise UsageError(
                f"{new['op']} on {new['device']} was timed by {old['clock']} in OLD and by {new['clock']} in "
                "NEW, and two clocks' times cannot be compared; measure the baseline again"
            )


def _by_key(results: Results) -> dict[tuple[str, ...], Row]:
    return {key_of(row): row for row in results.rows}


def _places(row: Row) -> tuple[tuple[str, ...], ...]:
    """Where to look for a row's controls: in its own case, or else on its device."""
    return case_of(row), (row["device"],)


def figure(row: Row, metric: str) -> float | None:
    """The geometric mean over the repeats, which is what is compared."""
    costs = _log_costs(row, metric)
    return math.exp(statistics.fmean(costs) * (-1 if METRICS[metric] else 1)) if costs else None


def _log_costs(row: Row, metric: str) -> list[float]:
    """One for each repeat, signed so that more is worse. Empty if the row lacks the metric."""
    values = row["each_repeat"].get(metric) or [row[metric]]
    if None in values:
        return []
    return [math.log(max(value, 1e-12)) * (-1 if METRICS[metric] else 1) for value in values]


def _unmatched(old: Row | None, new: Row | None) -> str:
    was, now = (
        row and ("failed" if row["status"] not in NOT_FAILED else row["status"]) for row in (old, new)
    )
    if now == "failed":
        return "still failing" if was == "failed" else "failing"
    if was == "ok" and now != "ok":
        return "lost" if now else "vanished"
    if now == "ok" and was != "ok":
        return "fixed" if was == "failed" else "appeared"
    return "skipped"


def _judge(
    old: Row,
    new: Row,
    gated: bool,
    costs: tuple[list[float], list[float]],
    controls: list[tuple[list[float], list[float]]],
    threshold: float,
    alpha: float,
    exact: bool,
) -> Change:
    # A control was timed in the same worker, so each repeat is set against that repeat's controls.
    controls = [pair for pair in controls if list(map(len, pair)) == list(map(len, costs))]
    alone = _weigh(old, new, gated, *costs, threshold, alpha, exact)
    if not controls:
        return alone
    # Centring each control first lets the median over controls of different sizes mean something.
    centred = [[[x - statistics.median(pair[0]) for x in side] for side in pair] for pair in controls]
    levels = [
        [statistics.median(column) for column in zip(*side, strict=True)]
        for side in zip(*centred, strict=True)
    ]
    before, after = (
        [x - level for x, level in zip(*both, strict=True)] for both in zip(costs, levels, strict=True)
    )
    controlled = _weigh(old, new, gated, before, after, threshold, alpha, exact)
    if controlled.verdict == "unsure" and _spread(before, after) > UNFOLLOWED * _spread(*costs):
        return replace(alone, controls_ignored=True)
    return replace(controlled, drift=math.exp(statistics.median(levels[1]) - statistics.median(levels[0])))


def _spread(*sides: list[float]) -> float:
    return math.sqrt(sum(map(statistics.pvariance, sides)))


def _weigh(
    old: Row,
    new: Row,
    gated: bool,
    before: list[float],
    after: list[float],
    threshold: float,
    alpha: float,
    exact: bool,
) -> Change:
    change, margin = _difference(before, after, alpha)
    margin = 0.0 if exact else margin
    limit, gross = math.log1p(threshold), math.log(GROSS)
    if abs(change) <= limit:
        verdict = "same" if margin is None or abs(change) + margin <= limit else "unsure"
    else:
        apart = max(min(after) - max(before), min(before) - max(after)) >= gross
        clear = apart or (margin is not None and abs(change) > margin)
        verdict = "unsure" if not clear else "slower" if change > 0 else "faster"
    low, high = (
        (None, None) if margin is None else (math.exp(change - margin), math.exp(min(change + margin, 700)))
    )
    return Change(old, new, verdict, gated, math.exp(change), low, high)


def _difference(before: list[float], after: list[float], alpha: float) -> tuple[float, float | None]:
    """Welch's test: the difference of the means, and the margin that noise exceeds with chance `alpha`."""
    change = statistics.fmean(after) - statistics.fmean(before)
    if min(len(before), len(after)) < 2:
        return change, None
    sides = [(statistics.variance(values) / len(values), len(values) - 1) for values in (before, after)]
    variance = sum(share for share, _ in sides)
    freedom = variance**2 / (sum(share**2 / count for share, count in sides) or 1)
    return change, float(special.stdtrit(max(1.0, freedom), 1 - alpha)) * math.sqrt(variance)


def _why_not(
    before: dict[tuple[str, ...], Row], after: dict[tuple[str, ...], Row], shared: bool, metric: str
) -> str:
    if not before or not after:
        return f"{'NEW' if before else 'OLD'} has no rows"
    if shared:
        return f"no row has {metric} in both"
    for place, column in enumerate(KEY):
        old, new = (sorted({key[place] for key in side}) for side in (before, after))
        if not set(old) & set(new):
            return f"{column} is {old[0]} in OLD and {new[0]} in NEW"
    return f"no row has the same {', '.join(KEY)} in both"


def _warnings(old: Results, new: Results, changes: list[Change], metric: str) -> list[str]:
    pairs = [(change.old, change.new) for change in changes if change.old and change.new and change.ratio]
    moved = dict.fromkeys(
        (a["device"], a["hardware"], b["hardware"])
        for a, b in pairs
        if not cpu.is_same(a["hardware"], b["hardware"])
    )
    warnings = [f"the hardware differs: {device} was {was} and is {now}" for device, was, now in moved]
    if not (old.record and new.record):
        warnings.append("a CSV file records no versions, so they were not compared; summary.json does")
    elif differing := machine.differences(old.record.get("versions", {}), new.record.get("versions", {})):
        warnings.append(f"versions differ: {', '.join(differing)}")
    if metric == "speedup" and any(a["baseline"] != b["baseline"] for a, b in pairs):
        warnings.append("some speed-ups are over different baselines")
    if any(change.ratio and change.low is None for change in changes):
        warnings.append(f"without repeats=N in both runs, only a change by {GROSS}x or more is called")
    return warnings
