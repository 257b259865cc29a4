"""Plots on log axes: time against size, the roofline, and times over several runs."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from runner.core.rows import Row, as_json, grouped
from runner.report import history
from runner.report.page import canvas
from runner.report.page.chart import Chart, Colours
from runner.report.page.summary import Ceilings
from runner.report.text import duration, printable, significant, size

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LOWEST, HIGHEST = 180, 360
TRIMMINGS = 72  # what a plot has besides its area, and a bar chart has not: labels and a key
MOST_POINTS = 2000
CROWD = 120  # with more points than this, they are drawn small
MOST_LINES = 60
_SYMBOLS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚"}


class Point(NamedTuple):
    row: Row
    x: float
    y: float
    line: Hashable = None  # points that share one are joined


def height_beside(charts: Iterable[Chart | None]) -> float:
    """For each of two plots, so that they end where the charts beside them do."""
    return min(max(sum(chart.height for chart in charts if chart) / 2 - TRIMMINGS, LOWEST), HIGHEST)


def time_against_size(rows: list[Row], colours: Colours, height: float) -> Chart | None:
    """The size is the one shape field that varies, if it is a number, and otherwise the bytes moved."""
    rows = [row for row in rows if row["status"] == "ok"]
    shapes = [row["shape"] for row in rows]
    names = dict.fromkeys(name for shape in shapes for name in shape)
    varying = [name for name in names if len({repr(shape.get(name)) for shape in shapes}) > 1]
    numeric = [name for name in varying if all(_is_positive(shape.get(name)) for shape in shapes)]
    by_field = len(varying) == len(numeric) == 1

    points = []
    for row, shape in zip(rows, shapes, strict=True):
        kinds = as_json([row["settings"], *(shape.get(name) for name in varying if name not in numeric)])
        line = (row["label"], row["variant"], row["dtype"], kinds)
        if x := shape[numeric[0]] if by_field else _bytes(row):
            points.append(Point(row, x, row["time_us"], line if len(numeric) == 1 else None))
    if not points:
        return None
    plot = _plot(numeric[0] if by_field else "bytes moved", "median time", height)
    canvas.log_axis(plot.xaxis, (point.x for point in points), _count if by_field else size)
    canvas.log_axis(plot.yaxis, (point.y for point in points), duration)
    return _chart("Time against size", "Lower is faster. Both axes are logarithmic.", plot, points, colours)


def roofline(rows: list[Row], colours: Colours, ceilings: Sequence[Ceilings], height: float) -> Chart | None:
    """An op that counts no FLOPs has no place on the usual plot, and gets bandwidth against size."""
    rows = [row for row in rows if row["status"] == "ok" and row["gb_per_s"]]
    if counted := [row for row in rows if row["tflop_per_s"]]:
        points = [
            Point(row, row["tflop_per_s"] * 1e3 / row["gb_per_s"], row["tflop_per_s"]) for row in counted
        ]
        roofs = {
            (one.copy_gb_per_s / 1e3, one.tflop_per_s[row["dtype"]])
            for one in ceilings
            for row in counted
            if row["dtype"] in one.tflop_per_s
        }
        plot = _plot("FLOPs for each byte", "TFLOP/s", height)
        _roofs(plot, points, roofs, _count, _count)
        _name_roof(
            plot,
            roofs,
            lambda slope, top: (f"{significant(slope * 1e3)} GB/s", f"{significant(top)} TFLOP/s"),
        )
        caption = "The roof is this device's measured copy bandwidth, then its matrix rate."
    elif rows:
        points = [Point(row, _bytes(row), row["gb_per_s"]) for row in rows]
        roofs = {(1e-3 / one.floor_us, one.copy_gb_per_s) for one in ceilings if one.floor_us}
        plot = _plot("bytes moved", "GB/s", height)
        _roofs(plot, points, roofs, size, _count)
        _name_roof(
            plot, roofs, lambda slope, top: (f"{duration(1e-3 / slope)} a call", f"{significant(top)} GB/s")
        )
        caption = "No FLOPs are counted: the roof is the time of a tiny call, then a copy's bandwidth."
    else:
        return None
    return _chart(
        "Roofline", caption if roofs else "No ceilings are stored for these rows.", plot, points, colours
    )


def over_runs(tracks: list[history.Track], runs: int, colours: Colours) -> Chart | None:
    tracks = [track for track in tracks if history.change(track)]
    if not tracks:
        return None
    caption = "A line for each impl on each case, over its first time. Lower is faster."
    if len(tracks) > MOST_LINES:
        caption += f" These are the {MOST_LINES} of {len(tracks)} that changed most."
        tracks = sorted(tracks, key=lambda track: -abs(math.log(history.change(track) or 1)))[:MOST_LINES]
    points = []
    for line, track in enumerate(tracks):
        times = history.times(track)
        points += [
            Point(track[number], number, time / times[min(times)], line) for number, time in times.items()
        ]
    plot = _plot("run", "time", (LOWEST + HIGHEST) / 2)
    numbers = range(1, runs + 1, math.ceil(runs / 12))
    plot.set(xlim=(0.8, runs + 0.2), xticks=numbers, xticklabels=[f"#{number}" for number in numbers])
    canvas.log_axis(plot.yaxis, (point.y for point in points), lambda tick: f"{tick:g}x", 1.12)
    plot.axhline(1, color=canvas.INK, linewidth=1)
    return _chart("Time in each run", caption, plot, points, colours)


def _plot(across: str, up: str, height: float) -> "Axes":
    plot = canvas.axes(height, 76, 26, 42)
    plot.set(xlabel=printable(across)[:60], ylabel=up, autoscale_on=False)
    plot.xaxis.set_label_coords(0.5, -24 / height)
    plot.yaxis.set_label_coords(-0.128, 0.5)
    return plot


def _roofs(
    plot: "Axes",
    points: list[Point],
    roofs: set[tuple[float, float]],
    across: Callable[[float], str],
    up: Callable[[float], str],
) -> None:
    """A roof rises with a slope until it reaches its top."""
    xs = [point.x for point in points] + [top / slope * side for slope, top in roofs for side in (1 / 4, 4)]
    canvas.log_axis(plot.xaxis, xs, across, 1.6)
    low, high = plot.get_xlim()
    canvas.log_axis(
        plot.yaxis,
        [point.y for point in points] + [top * one for _, top in roofs for one in (0.1, 1.6)],
        up,
        1.6,
    )
    for slope, top in sorted(roofs):
        corners = [low, top / slope, high], [low * slope, top, top]
        plot.fill_between(*corners, plot.get_ylim()[0], color="#2f6fed", alpha=0.05, linewidth=0)
        plot.plot(*corners, color=canvas.INK, linewidth=1.4)


def _name_roof(
    plot: "Axes", roofs: set[tuple[float, float]], words: Callable[[float, float], tuple[str, str]]
) -> None:
    """The highest, of which the others are the same for other dtypes or fewer threads."""
    if roofs:
        slope, top = max(roofs)
        rising, flat = words(slope, top)
        for text, x, y, shift in (
            (rising, top / slope / 2, top / 2, -8),
            (flat, plot.get_xlim()[1], top, -4),
        ):
            plot.annotate(
                text, (x, y), (shift, 5), textcoords="offset points", ha="right", annotation_clip=False
            )


def _chart(title: str, caption: str, plot: "Axes", points: list[Point], colours: Colours) -> Chart:
    """Colour tells the impl, and a symbol the variant, or else the dtype."""
    rows = [point.row for point in points]
    markers: dict[str, str] = {}
    for column in ("variant", "dtype"):
        if 1 < len(names := grouped(rows, itemgetter(column))) <= len(_SYMBOLS):
            markers = dict(zip(names, _SYMBOLS, strict=False))
            break

    series: dict[tuple[str, str], dict[Hashable, list[Point]]] = {}
    step, counts = math.ceil(len(points) / MOST_POINTS), Counter[tuple[str, str]]()
    caption += f" One point in {step:,} is drawn." * (step > 1)
    for point in points:
        look = colours.of(point.row), markers.get(point.row[column], "o")
        if counts[look] % step == 0:
            series.setdefault(look, {}).setdefault(point.line, []).append(point)
        counts[look] += 1
    crowded = len(points) > CROWD
    for (colour, marker), lines in series.items():
        xs: list[float] = []
        ys: list[float] = []
        for line in lines.values():  # one artist draws them all, lifting the pen at each NaN
            line.sort(key=lambda point: point.x)
            xs += [*(point.x for point in line), math.nan]
            ys += [*(point.y for point in line), math.nan]
        plot.plot(
            xs, ys, color=colour, marker=marker, linestyle="none" if None in lines else "-", alpha=0.85,
            linewidth=0.8 if crowded else 1.4, markersize=4 if crowded else 8.5, markeredgecolor="white",
            markeredgewidth=0 if crowded else 0.6,
        )  # fmt: skip
    symbols = {name: _SYMBOLS[marker] for name, marker in markers.items()}
    return Chart(title, caption, canvas.as_svg(plot), colours.key(rows), symbols)


def _bytes(row: Row) -> float:
    return float((row["gb_per_s"] or 0) * row["time_us"] * 1e3)


def _count(value: float) -> str:
    for prefix, one in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 10 * one or (value >= one and prefix != "k"):
            return f"{value / one:g}{prefix}"
    return f"{value:g}"


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
