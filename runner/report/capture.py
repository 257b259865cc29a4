"""What a captured step consists of: its operators, ranked, and what could not be captured."""

from collections.abc import Iterator

from runner.core.step import Step, StepOperator
from runner.report import markdown
from runner.report.grid import Cell, Grid
from runner.report.text import counted, duration, field_text

OVERSTATED = 1.1
MOST_SHAPES = 3  # of each operator, on a terminal
MOST_LETTERS = 44  # of a kernel's name, or of a shape


def headline(step: Step) -> str:
    threads = f", {counted(step.threads, 'thread')}" * (step.device == "cpu")
    where = f"on {step.hardware}{threads}"
    return f"The step takes {duration(step.time_us)} {where}. It was called {step.calls} times."


def ranking(step: Step, most_shapes: int | None = MOST_SHAPES) -> Grid:
    """Those that were written, each with its shapes. A screen shows the longest, and sums up the others."""
    lines = []
    for operator in step.operators:
        if operator.op or (most_shapes is None and not operator.callee.reason):
            name = Cell(operator.op or operator.callee.title, "winner" * bool(operator.op))
            lines.append(_line(step, name, [operator]))
            lines += _shapes(step, operator, most_shapes) if operator.op else []
    rest = [one for one in step.operators if not (one.op or one.callee.reason)]
    if rest and most_shapes:
        lines.append(_line(step, Cell(f"{counted(len(rest), 'smaller operator')}"), rest))
    if refused := [one for one in step.operators if one.callee.reason]:
        lines.append(_line(step, Cell("what cannot be replayed", "failed"), refused))
    idle = "Python, autograd, and code that is no operator" if step.device == "cpu" else "the GPU is idle"
    for what, us in (
        ("views and allocations", step.views_us),
        (idle, step.whole_us - step.operator_us - step.views_us),
    ):
        if us >= 1:
            lines.append([Cell(what), *_time(step, us), *[Cell()] * 4])
    return Grid("", ["operator", "share", "time", "calls", "shapes", "roof", "could save"], lines)


def refusals(step: Step) -> Grid:
    lines = [
        [
            Cell(_cut(one.callee.title)),
            _time(step, one.us)[0],
            Cell(f"{one.count:,}"),
            Cell(one.callee.reason),
        ]
        for one in step.operators
        if one.callee.reason
    ]
    return Grid("", ["cannot be replayed", "share", "calls", "reason"], lines, worded=(3,))


def remarks(step: Step) -> Iterator[str]:
    yield "roof: the least time that the hardware allows, as a share of the operator's."
    yield "could save: the share of the step that a kernel on that roofline would save."
    if step.is_host_bound:
        work = "kernels do real work" if step.device == "cpu" else "the GPU is busy"
        cures = [
            "a larger batch",
            *["torch.compile"] * (not step.is_compiled),
            *["CUDA graphs"] * (step.device != "cpu"),
        ]
        yield (
            f"The step is bound by the host: {work} for only {step.busy_share:.0%} of it, so no kernel would "
            f"help much. Try {' or '.join(cures)}."
        )
    if step.is_compiled:
        yield "Code under torch.compile ran uncompiled, both when it was timed and when it was profiled."
    if step.whole_us > OVERSTATED * step.time_us:
        yield f"Under the profiler the operators took {duration(step.whole_us)}, and shares are of that."
    yield from step.notes
    ops = counted(sum(bool(one.op) for one in step.operators), "op")
    yield f"Captured: {ops}, with {step.captured_share:.1%} of the operators' time."


def as_markdown(step: Step) -> str:
    grids = [grid for grid in (ranking(step, None), refusals(step)) if grid.lines]
    texts = map(markdown.markdown, remarks(step))
    return "\n\n".join(
        ["# A captured step", markdown.markdown(headline(step)), *map(markdown.of_grid, grids), *texts]
    )


def _line(step: Step, name: Cell, operators: list[StepOperator]) -> list[Cell]:
    us, least = sum(one.us for one in operators), [step.least_us(one) for one in operators]
    counts = sum(one.count for one in operators), sum(len(one.cases) for one in operators)
    floor = sum(filter(None, least))
    roof = ["", ""] if None in least else [f"{floor / us:.0%}", f"{(us - floor) / step.whole_us:.1%}"]
    return [name, *_time(step, us), *(Cell(f"{count:,}") for count in counts), *map(Cell, roof)]


def _shapes(step: Step, operator: StepOperator, most: int | None) -> Iterator[list[Cell]]:
    for case in operator.cases[:most]:
        if not case.us:
            continue
        texts = (field_text(value) for value in case.fields.values() if "'size'" in repr(value))
        tensors = " ".join(texts).replace(f"{operator.callee.dtype}(", "(")
        one = StepOperator(operator.callee, [case])
        cells = _line(step, Cell(f"  {_cut(tensors) if most else tensors}"), [one])
        yield [Cell(cell.text * (place != 4), "quiet") for place, cell in enumerate(cells)]
    if most and operator.cases[most:]:
        yield [Cell(f"  and {counted(len(operator.cases) - most, 'more shape')}", "quiet"), *[Cell()] * 6]


def _time(step: Step, us: float) -> list[Cell]:
    return [Cell(f"{us / step.whole_us:.1%}"), Cell(duration(us))]


def _cut(text: str) -> str:
    return text if len(text) <= MOST_LETTERS else f"{text[: MOST_LETTERS - 3]}..."
