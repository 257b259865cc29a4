"""The tables that end a captured step's run: the best choice for each shape, and the totals over the step."""

from collections.abc import Iterator

from runner.core.rows import Row, grouped
from runner.report.grid import Cell, Grid
from runner.report.text import counted, describe_cases, duration, times_as_fast
from runner.results import prediction
from runner.results.prediction import CountedCase, Prediction

FAR_APART = 2


def parts(rows: list[Row]) -> Iterator[tuple[list[Grid], list[str]]]:
    """The tables of each step, with the sentences that follow them."""
    found = list(prediction.of_rows(rows))
    _, names = describe_cases([one.cases[0].row | {"op": "", "shape": {}} for one in found])
    for one, name in zip(found, names, strict=True):
        where = f" ({name})" * bool(name)
        grids = (
            _choices(one, f"The best choice for each shape{where}"),
            _totals(one, f"Totals over the step{where}"),
        )
        yield [grid for grid in grids if grid.lines], list(_sentences(one))


def _choices(found: Prediction, title: str) -> Grid:
    """For the shapes that have more than one."""
    baseline, lines = found.step["baseline"], []
    contested = (case for case in found.cases if case.us.keys() - {baseline})
    for op, cases in grouped(contested, lambda case: case.row["op"]).items():
        for case, name in zip(cases, describe_cases([case.row for case in cases])[1], strict=True):
            choice = Cell(case.choice["label"], "winner") if case.choice else Cell(baseline)
            times = Cell(duration(case.baseline_us)), _against(case.best_us, case.baseline_us)
            lines.append(
                [Cell(f"{op} {name}".strip()), choice, Cell(f"{case.row['step']['count']:,}"), *times]
            )
    return Grid(title, ["shape", "choice", "calls", baseline, "with the choice"], lines, 2)


def _totals(found: Prediction, title: str) -> Grid:
    impls = found.impls

    def totals(cases: list[CountedCase]) -> list[float]:
        rivals = [sum(case.with_impl(impl) for case in cases) for impl in impls]
        return [
            sum(case.baseline_us for case in cases),
            *rivals,
            *[sum(case.best_us for case in cases)] * bool(impls),
        ]

    def line(name: str, cases: list[CountedCase]) -> list[Cell]:
        calls, profiled = (sum(case.row["step"][key] for case in cases) for key in ("count", "profiled_us"))
        (baseline, *others), ran = totals(cases), [any(impl in case.us for case in cases) for impl in impls]
        cells = [
            _against(us, baseline) if has_run else Cell()
            for us, has_run in zip(others, [*ran, any(ran)], strict=False)
        ]
        return [
            *map(Cell, (name, f"{calls:,}", duration(profiled) if profiled else "", duration(baseline))),
            *cells,
        ]

    lines = [line(op, cases) for op, cases in grouped(found.cases, lambda case: case.row["op"]).items()]
    lines += [line("all of these", found.cases)] * (len(lines) > 1)
    whole, *others = map(found.step_us, totals(found.cases))
    if whole:
        predicted = (_against(us or 0, whole, "winner") for us in others)
        lines.append(
            [
                Cell("the predicted step", "winner"),
                Cell(),
                Cell(),
                Cell(duration(whole), "winner"),
                *predicted,
            ]
        )
    return Grid(
        title,
        ["op", "calls", "profiled", found.step["baseline"], *impls, *["best choices"] * bool(impls)],
        lines,
    )


def _sentences(found: Prediction) -> Iterator[str]:
    baseline, whole = found.step["baseline"], found.step.get("time_us")
    if any(impl not in case.us for impl in found.impls for case in found.cases):
        yield f"An impl's total counts {baseline} for the shapes at which it has no time."
    if stand_ins := sum(case.is_stand_in for case in found.cases):
        yield f"The profiler's time stands in for {baseline} at {counted(stand_ins, 'shape')}."
    ratio = found.replayed_us / found.profiled_us if found.profiled_us else 1
    if not 1 / FAR_APART < ratio < FAR_APART and not found.unlike and found.column == "time_us":
        yield (
            f"The replays take {times_as_fast(ratio)} the profiler's time, so a prediction is rough. "
            "The operators may be very short, or a shape edited. If the machine was busy, capture again."
        )
    if found.column == "call_us":
        yield "The step is bound by the host, so these are times of calls from Python."
    if whole and found.unlike:
        yield f"No step time is predicted: the step was captured {found.unlike}."
    elif found.impls and (best := found.best_step_us):
        assert whole
        gain = times_as_fast(whole / best)
        yield f"The best choices predict a step of {duration(best)}, from {duration(whole)}: {gain}."


def _against(us: float, baseline_us: float, kind: str = "") -> Cell:
    return Cell(duration(us), kind, times_as_fast(baseline_us / us) if us else "")
