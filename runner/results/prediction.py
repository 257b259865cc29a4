"""From the rows of cases that carry counts, to the time of the step that they are part of."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.core.rows import Row, case_of, grouped, spelling


@dataclass(frozen=True)
class CountedCase:
    """Times are totals over the step, in microseconds."""

    row: Row  # any of its own
    baseline_us: float
    us: dict[str, float]  # by impl: that of its best config, if it was right
    choice: Row | None  # None where the baseline is the best, or ties with it
    is_stand_in: bool  # the baseline has no time, so the profiler's stands for it

    @property
    def best_us(self) -> float:
        return self.us[self.choice["impl"]] if self.choice else self.baseline_us

    def with_impl(self, impl: str) -> float:
        return self.us.get(impl, self.baseline_us)


@dataclass(frozen=True)
class Prediction:
    step: dict[str, Any]
    cases: list[CountedCase]
    column: str  # of the times that count
    unlike: str  # how these rows were measured otherwise than the step, which then has no prediction

    @property
    def impls(self) -> list[str]:
        """Those that are not the baseline."""
        names = dict.fromkeys(name for case in self.cases for name in case.us)
        return [name for name in names if name != self.step["baseline"]]

    @property
    def replayed_us(self) -> float:
        """The baseline's total."""
        return sum(case.baseline_us for case in self.cases)

    @property
    def profiled_us(self) -> float:
        return float(sum(case.row["step"]["profiled_us"] for case in self.cases))

    @property
    def best_step_us(self) -> float | None:
        """With the best choice for each shape."""
        return self.step_us(sum(case.best_us for case in self.cases))

    def step_us(self, total_us: float) -> float | None:
        """Where the cases take that total. They cannot save more than they took within the step."""
        if self.unlike or not (whole := self.step.get("time_us")):
            return None
        replayed, profiled = self.replayed_us, self.profiled_us
        within = (
            min(whole, replayed, profiled or replayed) if self.column == "time_us" else min(whole, replayed)
        )
        return float(whole - (replayed - total_us) * (within / replayed if replayed else 0))


def of_rows(rows: list[Row]) -> Iterator[Prediction]:
    """One for each step, and for each way in which its cases were measured."""

    def way(row: Row) -> tuple[Any, ...]:
        dtype = "" if row["dtype"] == row["step"]["dtype"] else row["dtype"]
        step = row["step"].get("time_us"), row["step"]["baseline"]
        return *step, row["device"], row["hardware"], row["variant"], spelling(row["settings"]), dtype

    for its in grouped((row for row in rows if row["step"]), way).values():
        first, step = its[0], its[0]["step"]
        column = "call_us" if step.get("bound") == "host" and first["device"] != "cpu" else "time_us"
        cases = [case for one in grouped(its, case_of).values() if (case := _counted(one, column))]
        if cases:
            yield Prediction(step, cases, column, _unlike(first))


def _counted(rows: list[Row], column: str) -> CountedCase | None:
    step = rows[0]["step"]
    right = [row for row in rows if row["status"] == "ok" and row["verdict"] != "yardstick"]
    best = {row["impl"]: row for row in sorted(right, key=lambda row: -row[column])}
    us = {row["impl"]: best[row["impl"]][column] * step["count"] for row in right}
    baseline = best.get(step["baseline"])
    if not right or not (baseline or step["profiled_us"]):
        return None
    baseline_us, fastest = (
        us.get(step["baseline"], step["profiled_us"]),
        min(right, key=lambda row: row[column]),
    )
    is_tie = baseline and column == "time_us" and baseline["verdict"] == "tie"
    is_better = us[fastest["impl"]] < baseline_us and not is_tie
    return CountedCase(rows[0], baseline_us, us, fastest if is_better else None, not baseline)


def _unlike(row: Row) -> str:
    step, threads = row["step"], row["settings"].get("threads")
    if row["dtype"] != step["dtype"]:
        return f"in {step['dtype']}"
    if row["hardware"] != step.get("hardware", row["hardware"]):
        return f"on {step['hardware']}"
    return (
        f"with threads={step['threads']}"
        if row["device"] == "cpu" and threads != step.get("threads", threads)
        else ""
    )
