"""Matches the rows of two runs, and judges each change against how much fresh workers differ."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.core.errors import UsageError, unknown
from runner.core.rows import KEY, NOT_FAILED, Row, case_of, key_of
from runner.results import change
from runner.results.runs import METRICS, SEVERAL, Results
from runner.system import cpu, machine

PASSED, FAILED, UNDECIDED = 0, 1, 3  # as exit statuses
# Without repeats nothing says how much runs differ, so only a change by this factor is called.
GROSS = 1.5
# The chance that noise alone makes any row slower, and the most that any one row may have of it.
FALSE_ALARMS, FALSE_ALARMS_EACH = 0.025, 0.01
# Controls that make a row's repeats differ this many times as much are moved by something that it is not.
UNFOLLOWED = 4
# Controls that move by more than this factor may have been changed too.
LARGE_DRIFT = 1.3
# A row passes as `unsure` only if it is shown to be less than this many times as slow.
MOST_UNSURE = 1.25

_Costs = tuple[list[float], list[float]]  # the logarithms of a row's repeats, before and after


@dataclass(frozen=True)
class Rules:
    metric: str = "time_us"
    threshold: float = 0.05
    impls: Sequence[str] = ()  # those that are gated, if not all are
    fail_on_unsure: bool = False
    paired: bool = False  # each new repeat was measured beside the old one, so there is no need of controls


@dataclass(frozen=True)
class Change:
    old: Row | None
    new: Row | None
    verdict: str  # docs/results.md lists them
    gated: bool
    ratio: float | None = None  # the cost now over the cost before, less the drift
    low: float | None = None
    high: float | None = None
    drift: float | None = None  # what the controls took out of the ratio
    controls_ignored: bool = False

    @property
    def row(self) -> Row:
        return self.new or self.old or {}


@dataclass(frozen=True)
class Comparison:
    rules: Rules
    changes: list[Change]
    warnings: list[str]
    unfinished: dict[str, str]  # the names of such runs, by OLD or NEW

    def fails(self, one: Change) -> bool:
        failing = ("slower", "failing", "lost", *["vanished"] * ("NEW" not in self.unfinished))
        strict = self.rules.fail_on_unsure and one.verdict in ("unsure", "suspect", "drifted")
        return one.gated and (one.verdict in failing or strict)

    def is_undecided(self, one: Change) -> bool:
        open_verdicts = ("suspect", "drifted", "changed", *["unsure"] * self.rules.paired)
        return one.gated and (one.verdict in open_verdicts or self.could_not_run(one)) and not self.fails(one)

    def could_not_run(self, one: Change) -> bool:
        """At a revision, an error may only mean that a built or untracked file is missing there."""
        return self.rules.paired and one.verdict == "fixed" and (one.old or {}).get("status") == "error"

    @property
    def status(self) -> int:
        if any(map(self.fails, self.changes)):
            return FAILED
        return UNDECIDED if self.unfinished or any(map(self.is_undecided, self.changes)) else PASSED


def compare(old: Results, new: Results, rules: Rules) -> Comparison:
    before, after, metric = _by_key(old), _by_key(new), rules.metric
    for name in rules.impls:
        if name not in (names := [row["impl"] for row in (*before.values(), *after.values())]):
            raise unknown("impl", name, names)
    _refuse_one_run(old, new, before, after)

    def gated(row: Row) -> bool:
        return not rules.impls or row["impl"] in rules.impls

    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    measured = (
        (key, (_log_costs(a, metric), _log_costs(b, metric)))
        for key, (a, b) in pairs.items()
        if a and b and a["status"] == b["status"] == "ok" and not _differ(a, b, "work")
    )
    costs = {key: both for key, both in measured if all(both)}
    if metric not in ("call_us", "peak_bytes"):
        _require_one_clock([(before[key], after[key]) for key in costs])
    # A speed-up is free of drift already, and memory has none.
    has_controls = not rules.paired and metric not in ("speedup", "peak_bytes")
    levels = _levels([(after[key], costs[key]) for key in costs if has_controls and not gated(after[key])])
    alpha = min(FALSE_ALARMS_EACH, FALSE_ALARMS / max(1, sum(gated(after[key]) for key in costs)))

    changes = []
    for key, (a, b) in pairs.items():
        if a and b and key in costs:
            found = Change(a, b, "", gated(b))
            changes.append(
                _judge(found, costs[key], levels(b, costs[key]) if gated(b) else None, rules, alpha)
            )
        else:
            changes.append(Change(a, b, _unmatched(a, b), gated(b or a or {})))

    shared = [one for one in changes if one.gated and one.old and one.new]
    if not any(one.ratio or one.verdict in ("failing", "lost", "fixed", "changed") for one in shared):
        raise UsageError(f"nothing matched: {_why_not(old, new, shared, rules)}")
    unfinished = {side: run.name for side, run in (("OLD", old), ("NEW", new)) if not run.is_finished}
    return Comparison(rules, changes, _warnings(old, new, changes, metric), unfinished)


def figure(row: Row, metric: str) -> float | None:
    """What is compared of the repeats."""
    costs = _log_costs(row, metric)
    return math.exp(change.location(costs) * (-1 if METRICS[metric] else 1)) if costs else None


def _by_key(results: Results) -> dict[tuple[str, ...], Row]:
    if len(found := {key_of(row): row for row in results.rows}) < len(results.rows):
        raise UsageError(f"{results.name} holds the rows of several runs; name the runs themselves")
    return found


def _refuse_one_run(old: Results, new: Results, before: dict[Any, Row], after: dict[Any, Row]) -> None:
    """A copy of a run's file is that run too."""

    def origins(run: Results) -> set[object]:
        return {run.path, run.record.get("started"), *(row["started"] for row in run.rows[:1])} - {None, ""}

    def is_alike(key: Any) -> bool:
        return math.isclose(before[key]["time_us"] or 0, after[key]["time_us"] or 0, rel_tol=1e-5)

    if origins(old) & origins(new) and before.keys() == after.keys() and all(map(is_alike, before)):
        raise UsageError(
            f"{old.name} and {new.name} are the same run. A run that fails to start leaves outputs/latest "
            "as it was, so give the new run an `out` of its own"
        )


def _require_one_clock(pairs: list[tuple[Row, Row]]) -> None:
    for old, new in pairs:
        if _differ(old, new, "clock"):
            raise UsageError(
                f"{new['op']} on {new['device']} was timed by {old['clock']} in OLD and by {new['clock']} in "
                "NEW, and two clocks' times cannot be compared; measure the baseline again"
            )


def _differ(old: Row, new: Row, column: str) -> bool:
    """In any of their repeats. A blank matches anything."""
    return len({*old[column].split(SEVERAL), *new[column].split(SEVERAL)} - {""}) > 1


def _log_costs(row: Row, metric: str) -> list[float]:
    """One for each repeat, signed so that more is worse. Empty if the row lacks the metric."""
    values, sign = row["each_repeat"].get(metric) or [row[metric]], -1 if METRICS[metric] else 1
    return [] if None in values else [sign * math.log(max(value, 1e-12)) for value in values]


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
    return "changed" if old and new and _differ(old, new, "work") else "skipped"


def _levels(controls: list[tuple[Row, _Costs]]) -> Callable[[Row, _Costs], _Costs | None]:
    """Returns how the controls stood in each of a row's repeats: those of its case, or else of its device."""

    def places(row: Row, costs: _Costs) -> list[tuple[Any, ...]]:
        return [(place, *map(len, costs)) for place in (case_of(row), row["device"])]

    # Centring each control first lets the median over controls of different sizes mean something.
    centred: dict[tuple[Any, ...], list[list[list[float]]]] = {}
    for row, costs in controls:
        centre = change.location(costs[0])
        for place in places(row, costs):
            centred.setdefault(place, []).append([[cost - centre for cost in side] for side in costs])

    def medians(those: list[list[list[float]]], side: int) -> list[float]:
        return list(map(statistics.median, zip(*(one[side] for one in those), strict=True)))

    levels = {place: (medians(those, 0), medians(those, 1)) for place, those in centred.items()}
    return lambda row, costs: (
        next(filter(None, map(levels.get, places(row, costs))), None) if levels else None
    )


def _judge(found: Change, costs: _Costs, levels: _Costs | None, rules: Rules, alpha: float) -> Change:
    """A control was timed in the same worker, so each repeat is set against that repeat's controls."""
    alone = _weigh(found, *costs, rules, alpha)
    if not levels:
        return alone
    before, after = (
        [cost - level for cost, level in zip(*both, strict=True)] for both in zip(costs, levels, strict=True)
    )
    controlled = _weigh(found, before, after, rules, alpha)
    assert alone.ratio
    assert controlled.ratio
    drift, moved = alone.ratio / controlled.ratio, change.location(levels[1]) - change.location(levels[0])
    have_moved = min(levels[1]) > max(levels[0]) or min(levels[0]) > max(levels[1])
    is_wild = change.spread(before, after) > UNFOLLOWED * change.spread(*costs)
    if is_wild and not have_moved:
        return replace(alone, controls_ignored=True)
    if abs(moved) > math.log(LARGE_DRIFT) and not alone.verdict == controlled.verdict == "slower":
        return replace(controlled, verdict="drifted", drift=drift)
    return replace(controlled, drift=drift)


def _weigh(found: Change, before: list[float], after: list[float], rules: Rules, alpha: float) -> Change:
    value, low, high = change.estimate(before, after, alpha, rules.paired)
    if rules.metric == "peak_bytes":
        low = high = value
    limit, gross = math.log1p(rules.threshold), math.log(GROSS)
    if value > limit:
        is_clear = min(after) - max(before) >= gross or (low is not None and low > 0)
        verdict = "slower" if is_clear else "suspect"
    elif value < -limit and (min(before) - max(after) >= gross or (low is not None and 2 * value < low)):
        verdict = "faster"
    elif high is None or high <= limit:
        verdict = "same"
    else:
        verdict = "unsure" if high <= max(math.log(MOST_UNSURE), 2 * limit) else "suspect"
    low, high = (None if bound is None else math.exp(max(-700, min(bound, 700))) for bound in (low, high))
    return Change(found.old, found.new, verdict, found.gated, math.exp(value), low, high)


def _why_not(old: Results, new: Results, shared: list[Change], rules: Rules) -> str:
    if not old.rows or not new.rows:
        return f"{'NEW' if old.rows else 'OLD'} has no rows"
    if shared:
        reason = next(
            (f"; {one.row['impl']}: {one.row['reason']}" for one in shared if one.row["reason"]), ""
        )
        return f"no row has {rules.metric} in both{reason}"
    if rules.impls and not any(row["impl"] in rules.impls for row in old.rows):
        return f"OLD has no impl {' or '.join(rules.impls)}"
    for column in KEY:
        was, now = (sorted({key_of(row, [column])[0] for row in side.rows}) for side in (old, new))
        if not set(was) & set(now):
            return f"{column} is {was[0]} in OLD and {now[0]} in NEW"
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
