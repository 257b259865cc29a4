"""What `runner.bench` and `runner.tune` return."""

import functools
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from runner.api import notebook
from runner.core import stats
from runner.core.case import Case
from runner.core.errors import UsageError, unknown
from runner.core.rows import NOT_FAILED, Row, case_of, grouped
from runner.core.space import Config
from runner.report import tuning
from runner.report.text import times_as_fast, with_case_names
from runner.results import tuned

if TYPE_CHECKING:
    import pandas as pd


class BenchResult:
    """Prints as the command's table, and shows as HTML in a notebook."""

    def __init__(self, rows: list[Row], cases: Sequence[Case], tracebacks: dict[str, str]) -> None:
        self._rows = rows
        self._baselines = {case.variant: case.baseline for case in cases}
        self._tie_below = {case.device.name: case.device.tie_below for case in cases}
        self.tracebacks = tracebacks  # of each impl that raised, by its label

    @functools.cached_property
    def rows(self) -> "pd.DataFrame":
        """A row for each impl on each case, with the columns of results.csv."""
        from runner.results import frame  # pandas takes longer to import than a quick call to run

        return frame.of_rows(self._rows)

    def assert_ok(self) -> "BenchResult":
        """Raises `AssertionError` if any impl failed, or if all were skipped."""
        __tracebackhide__ = True
        failed = [row for row in self._rows if row["status"] not in NOT_FAILED]
        if failed or all(row["status"] == "skipped" for row in self._rows):
            self._fail([self._unmeasured(row) for row in failed or self._rows])
        return self

    def assert_faster(self, impl: str, by: float = 1.0) -> "BenchResult":
        """Raises `AssertionError` unless `impl` is right, and `by` times as fast as the baseline.

        In every case, the whole 99% interval of its speed-up must be above `by`. Of `params`, the best count.
        """
        __tracebackhide__ = True
        if impl not in (names := [row[column] for row in self._rows for column in ("impl", "label")]):
            raise unknown("impl", impl, names)
        if not isinstance(by, int | float) or not 0 < by < math.inf:
            raise UsageError(f"`by` must be a ratio above 0, such as 1.2, not {by!r}")
        doubts = [
            f"{rows[0]['case']}: {doubt}".removeprefix(": ")
            for rows in grouped(with_case_names(self._rows), case_of).values()
            if (doubt := self._doubt(rows, impl, by))
        ]
        if doubts:
            self._fail(doubts)
        return self

    def __repr__(self) -> str:
        from runner.report import terminal

        terminal.show(self._rows, terminal.console(text := io.StringIO()))
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return notebook.of_run(self._rows)

    def _doubt(self, case: list[Row], impl: str, by: float) -> str | None:
        """Why this case does not show that `impl` is so fast."""
        own = [row for row in case if impl in (row["impl"], row["label"])]
        if not own:
            return None
        baseline = [row for row in case if row["impl"] == self._baselines[row["variant"]]]
        if not baseline or baseline[0] in own:
            return f"{impl} has no baseline to be faster than; the first impl is the baseline"
        timed = [row for row in own if row["status"] == "ok"]
        if lacking := [row for row in own if row["status"] not in NOT_FAILED] or (not timed and own):
            return self._unmeasured(lacking[0])
        best = max(timed, key=lambda row: row["speedup_low"])
        if best["baseline"] not in (row["label"] for row in baseline):
            return self._unmeasured(baseline[0])
        if best["samples"] < stats.FEWEST_ROUNDS * best["repeats"]:
            return f"{stats.FEWEST_ROUNDS} rounds are needed for an interval, and there were fewer"
        is_tie = by >= 1 and best["speedup"] < 1 + self._tie_below[best["device"]]
        if best["speedup_low"] > by and not is_tie:
            return None
        value, low, high = (times_as_fast(best[name]) for name in ("speedup", "speedup_low", "speedup_high"))
        return (
            f"{best['label']} is not shown to be {by:g}x as fast as {best['baseline']}: "
            f"it read {value}, with a 99% interval of {low} to {high}"
        )

    def _unmeasured(self, row: Row) -> str:
        traceback = self.tracebacks.get(row["label"], "")
        return f"{row['label']}: {row['status']}: {row['reason']}\n{traceback}".rstrip()

    def _fail(self, reasons: list[str]) -> None:
        __tracebackhide__ = True
        raise AssertionError("\n".join([*dict.fromkeys(reasons), "", repr(self)]))


class TuneResult(BenchResult):
    """Its rows are those of the last paired rounds: the best few configs, the default and the rivals."""

    def __init__(
        self,
        rows: list[Row],
        cases: Sequence[Case],
        tracebacks: dict[str, str],
        records: dict[str, list[tuned.Record]],
    ) -> None:
        super().__init__(rows, cases, tracebacks)
        self.entries = tuned.entries(records[tuned.WINNERS])  # those of tuned.json, one for each case
        self._searches, self._is_one = tuned.searches(records[tuned.TRIES]), len(cases) == 1

    @property
    def best(self) -> Config:
        """The winner's params. Raises `UsageError` if no config was right, or if there are several cases."""
        if not self._is_one:
            raise UsageError("there are several cases, each with a best config of its own; see `entries`")
        if not self.entries:
            failed = (self._unmeasured(row) for row in self._rows if row["status"] != "ok")
            raise UsageError("\n".join(["no config was right", *failed]))
        return dict(self.entries[0]["params"])

    @functools.cached_property
    def tries(self) -> "pd.DataFrame":
        """A row for each try, in order, with a column for each param."""
        import pandas as pd

        columns = ("status", "time_us", "reason", "shape", "dtype", "device")
        tries = (one for its in self._searches.values() for one in its)
        return pd.DataFrame(
            {"params." * (name in columns) + name: value for name, value in one["params"].items()}
            | {name: one.get(name) for name in columns}
            for one in tries
        )

    def __repr__(self) -> str:
        from runner.report import terminal

        terminal.show(self._rows, console := terminal.console(text := io.StringIO()))
        terminal.show_tuning(self.entries, self._searches, console)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return notebook.of_run(self._rows, tuning.tables(self.entries))
