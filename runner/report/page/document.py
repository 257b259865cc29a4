"""Puts the tables and charts of a run, or of a history, into the templates."""

import base64
import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2

from runner.core.errors import describe
from runner.core.rows import NOT_FAILED, Row, case_of, grouped
from runner.report import extras, footnotes, history, prediction, times, tuning
from runner.report.grid import Cell, Grid
from runner.report.page import bars, canvas, plots, searches, summary
from runner.report.page.chart import Chart, colours
from runner.report.text import counted, describe_cases, with_case_names
from runner.results import tuned
from runner.results.runs import Results

MOST_TITLED = 3
_TEMPLATES = Path(__file__).with_name("templates")


@dataclass
class Section:
    op: str
    device: str
    hardware: str
    shared: str  # what all its cases have in common
    tables: list[Grid]
    functions: list[tuple[str, str]]  # each impl, with what it calls
    left: dict[str, Chart | None] = field(default_factory=dict)
    right: dict[str, Chart | None] = field(default_factory=dict)


def of_run(rows: list[Row], results: Results, conditions: Sequence[str] = ()) -> str:
    record, numbers = results.record, footnotes.numbers(rows)
    groups = list(grouped(rows, lambda row: (row["op"], row["device"], row["hardware"])).values())
    several = len({row["machine"] for row in rows}) > 1
    sections, winners = [], tuned.of_rows(results.winners, rows)
    for its in groups:
        main = list(times.grids(its, numbers))
        tables = [
            *tuning.tables(tuned.of_rows(winners, its)),
            *(map(_with_machines, main) if several else main),
            *(replace(grid, title="Further figures") for grid in extras.figure_tables(its)),
            *extras.matrices(its),
        ]
        sections.append(_section(its, tables))
    overview: list[Chart] = []

    def draw() -> None:
        parts = list(zip(sections, groups, colours(groups), strict=True))
        if len(parts) > 1:
            ranked = [(one, shades) for _, its, shades in parts for one in summary.standings(its)]
            overview.extend(bars.overview(ranked))
        for section, its, shades in parts:
            section.left = {"speedup": bars.speedups(its, shades), "memory": bars.memory(its, shades)}
            height = plots.height_beside(section.left.values())
            section.right = {
                "size": plots.time_against_size(its, shades, height),
                "roofline": plots.roofline(its, shades, summary.ceilings(its, record), height),
            }
            if not any(section.left.values()):
                section.left = {"size": section.right.pop("size")}
            tried = [tries for tries in results.searches.values() if tuned.of_rows(tries[:1], its)]
            for impl, some in grouped(tried, lambda tries: tries[0]["impl"]).items():
                section.left = {f"tries of {impl}": searches.progress(some)} | section.left
                section.right = {f"parameters of {impl}": searches.parameters(some)} | section.right

    ops = list(dict.fromkeys(row["op"] for row in rows))
    hardware = grouped(rows, lambda row: row["hardware"])
    return _render(
        "run.html",
        notices=_notices(draw, conditions),
        title=", ".join(ops) if 0 < len(ops) <= MOST_TITLED else counted(len(ops), "op"),
        hardware=[name for name in hardware if name],
        machine_count=len({row["machine"] for row in rows}),
        date=record.get("started", "")[:16].replace("T", " "),
        command=summary.command(record),
        tiles=summary.tiles(rows, record, winners),
        overview=overview,
        sections=sections,
        failures=_failures(rows),
        legend=list(footnotes.legend(rows)),
        footnotes=list(footnotes.footnotes(rows)),
        profiles=list(extras.profiles(rows)),
        predictions=list(prediction.parts(rows)),
        facts=summary.facts(record),
        machines=[summary.machines(rows), summary.ceilings_table(record)],
    )


def of_history(rows: list[Row], runs: Sequence[Results], conditions: Sequence[str] = ()) -> str:
    tracks = list(history.tracks(rows, runs).values())
    groups = [[row for track in some for row in track.values()] for some in tracks]
    sections = [_section(its, [history.table(some)]) for its, some in zip(groups, tracks, strict=True)]

    def draw() -> None:
        for section, some, shades in zip(sections, tracks, colours(groups), strict=True):
            section.left = {"history": plots.over_runs(some, len(runs), shades)}
            section.right = {"changes": bars.changes(some, shades)}

    listed = history.runs_table(rows, runs)
    lines = [
        [*line[:-1], Cell(summary.command(run.record), "code"), line[-1]]
        for line, run in zip(listed.lines, runs, strict=True)
    ]
    numbers = {results.name: f"#{number}" for number, results in enumerate(runs, 1)}
    return _render(
        "history.html",
        notices=_notices(draw, conditions),
        title=f"History of {len(runs)} runs",
        hardware=list(dict.fromkeys(row["hardware"] for row in rows if row["hardware"])),
        runs=Grid("", [*listed.heads[:-1], "command", listed.heads[-1]], lines, listed.naming + 1),
        sections=sections,
        failures=_failures([row | {"label": f"{row['label']} in {numbers[row['run']]}"} for row in rows]),
        legend=history.LEGEND,
    )


def _section(rows: list[Row], tables: list[Grid]) -> Section:
    op, device = rows[0]["op"], rows[0]["device"]
    hardware = "; ".join(dict.fromkeys(row["hardware"] for row in rows if row["hardware"]))
    cases = list({case_of(row): row for row in rows}.values())
    shared = describe_cases([row | {"op": "", "device": ""} for row in cases])[0]
    heading = describe_cases(cases)[0]
    tables = [replace(grid, title="") if grid.title == heading else grid for grid in tables]
    functions = dict.fromkeys((row["impl"], row["function"]) for row in rows if row["function"])
    return Section(op, device, hardware, shared, tables, list(functions))


def _with_machines(grid: Grid) -> Grid:
    lines = [[name, Cell(name.tip, "quiet"), *figures] for name, *figures in grid.lines]
    return Grid(grid.title, [grid.heads[0], "machine", *grid.heads[1:]], lines, 2)


def _failures(rows: list[Row]) -> Grid:
    lines = [
        [Cell(row["status"], "failed"), Cell(row["label"]), Cell(row["case"]), Cell(row["reason"], "code")]
        for row in (with_case_names(rows) if any(row["status"] not in NOT_FAILED for row in rows) else ())
        if row["status"] not in NOT_FAILED
    ]
    return Grid("", ["status", "impl", "case", "reason"], lines, 4)


def _notices(draw: Callable[[], None], conditions: Sequence[str]) -> list[str]:
    """Draws the charts, and returns what the page must say that it lacks."""
    notices = [f"Only the rows where {' and '.join(conditions)}."] if conditions else []
    try:
        with canvas.drawing():
            draw()
    except Exception as error:
        notices.append(f"The charts could not be drawn: {describe(error)}")
        logging.getLogger(__name__).warning(f"the page's charts could not be drawn: {describe(error)}")
    return notices


def _render(template: str, **context: Any) -> str:
    script = (_TEMPLATES / "filter.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _environment().get_template(template).render(script=script, script_digest=digest, **context)


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
