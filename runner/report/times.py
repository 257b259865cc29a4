"""A run's main tables: a line for each case, with its impls side by side."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from runner.core.rows import NOT_FAILED, Row, case_of, grouped, standing
from runner.report.grid import Cell, Grid
from runner.report.text import EDITED_MARK, counted, describe_cases, duration, size, times_as_fast

Numbers = dict[tuple[str, str], int]  # the footnote of each status and reason

# An impl with more configs than this gets a line for each, and a screen shows only its best.
MOST_SIDE_BY_SIDE, MOST_CONFIGS = 2, 12
_MARKS = {"winner": "* ", "tie": "= "}


def grids(rows: list[Row], numbers: Numbers, most_configs: int | None = None) -> Iterator[Grid]:
    """An op's variants share a table where they have the same impls, on one device. The roof comes last."""
    rows = [row for row in rows if not row["matrix"]]

    def variant_of(row: Row) -> tuple[str, str, str]:
        return row["op"], row["device"], row["variant"]

    impls = {key: frozenset(row["label"] for row in its) for key, its in grouped(rows, variant_of).items()}
    for section in grouped(rows, lambda row: (row["op"], row["device"], impls[variant_of(row)])).values():
        labels = list(dict.fromkeys(row["label"] for row in section))
        cases = [{row["label"]: row for row in its} for its in grouped(section, case_of).values()]
        configs = Counter({row["label"]: row["impl"] for row in section}.values())
        if max(configs.values()) > MOST_SIDE_BY_SIDE:
            yield from (_ranking(case, numbers, most_configs) for case in cases)
            continue
        title, names = describe_cases([next(iter(case.values())) for case in cases])
        lines = [
            [
                Cell(name, tip=", ".join(dict.fromkeys(row["machine"] for row in case.values()))),
                *(_cell(case[label], case, numbers) if label in case else Cell() for label in labels),
                _roof(case.values()),
            ]
            for name, case in zip(names, cases, strict=True)
        ]
        yield Grid(title, ["", *labels, "roof"], lines)


def has_call_time(row: Row) -> bool:
    return bool(row["status"] == "ok" and row["call_us"] and row["call_us"] != row["time_us"])


def unmeasured(row: Row, footnote: str = "") -> Cell:
    text = f"{EDITED_MARK * bool(row['manual_code'])}{row['status']} {footnote}".rstrip()
    return Cell(text, "quiet" if row["status"] in NOT_FAILED else "failed", tip=row["reason"])


def details(row: Row) -> str:
    """What a cell has no room for."""
    lines = []
    if row["ci_low_us"] and row["ci_high_us"]:
        lines.append(f"95% interval: {duration(row['ci_low_us'])} to {duration(row['ci_high_us'])}")
    if row["speedup_low"] and row["speedup_high"] and row["baseline"] != row["label"]:
        low, high = times_as_fast(row["speedup_low"]), times_as_fast(row["speedup_high"])
        lines.append(f"over {row['baseline']}, 99% interval: {low} to {high}")
    for column, unit in (("gb_per_s", "GB/s"), ("tflop_per_s", "TFLOP/s"), ("max_error", "largest error")):
        if row[column] is not None:
            lines.append(f"{unit}: {row[column]:.4g}")
    if row["peak_bytes"] is not None:
        lines.append(f"peak memory: {size(row['peak_bytes'])}")
    return "\n".join(
        filter(None, [*lines, *row["notes"], row["machine"] and f"measured on {row['machine']}"])
    )


def _ranking(case: dict[str, Row], numbers: Numbers, most_configs: int | None) -> Grid:
    """One case, with its fastest row first."""
    ranked = sorted(case.values(), key=lambda row: row["time_us"] or math.inf)
    configs = grouped(ranked, lambda row: row["impl"])
    hidden = {
        impl: its[most_configs:] for impl, its in configs.items() if most_configs and its[most_configs:]
    }
    left_out = {row["label"] for its in hidden.values() for row in its}
    lines = []
    for row in (row for row in ranked if row["label"] not in left_out):
        first, *others = configs[row["impl"]]
        is_best = others and row is first and row["status"] == "ok"
        name = Cell(row["label"] + " (best)" * bool(is_best), "winner" * bool(is_best), tip=row["machine"])
        lines.append([name, _cell(row, case, numbers), _roof([row])])
    for impl, its in hidden.items():
        failed = sum(row["status"] != "ok" for row in its)
        more = f"and {counted(len(its), 'more config')} of {impl}" + f", {failed:,} with no time" * bool(
            failed
        )
        lines.append([Cell(f"{more}; the page has all", "quiet"), Cell(), Cell()])
    return Grid(describe_cases(ranked[:1])[0], ["", "time", "roof"], lines)


def _cell(row: Row, case: dict[str, Row], numbers: Numbers) -> Cell:
    if row["status"] != "ok":
        return unmeasured(row, f"[{numbers[row['status'], row['reason']]}]")

    baseline = case.get(row["baseline"])  # a filter may have left it out
    compared = row["verdict"] and row["speedup"] and (baseline is None or baseline["status"] == "ok")
    marks = _MARKS.get(row["verdict"], "") + "~" * bool(row["notes"]) + EDITED_MARK * bool(row["manual_code"])
    call = None
    if has_call_time(row):
        theirs = compared and baseline and baseline["call_us"]
        ratio = times_as_fast(theirs / row["call_us"]) if theirs else ""
        call = Cell(duration(row["call_us"]), aside=ratio)
    return Cell(
        marks + duration(row["time_us"]),
        row["verdict"] if row["verdict"] in _MARKS else "",
        times_as_fast(row["speedup"]) if compared else "",
        call,
        details(row),
    )


def _roof(rows: Iterable[Row]) -> Cell:
    fastest = min((row for row in rows if row["status"] == "ok"), key=standing, default=None)
    return Cell(f"{fastest['roof_fraction']:.0%}" if fastest and fastest["roof_fraction"] else "")
