"""Bar charts: speed-ups with their intervals, and peak memory."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from runner.core.rows import Row, case_of, grouped
from runner.report import history
from runner.report.page import canvas
from runner.report.page.chart import Chart, Colours
from runner.report.page.summary import Standing, is_compared
from runner.report.text import EDITED_MARK, printable, size, times_as_fast, with_case_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_BARS, MOST_MEMORY_BARS, MOST_OVERVIEW_BARS = 24, 12, 60
ONE_SCALE = 10  # cases whose memory differs by more would hide the smaller ones' impls
PITCH, GAP, LINE = 19, 9, 13  # of a bar, between cases, and of a line of text
NAME_CHARACTERS, NAME_LINES = 32, 3
CHARACTERS = 52  # for the name and the label together
CHARACTER = 6.4  # about the width of one


class Bar(NamedTuple):
    group: str
    label: str
    colour: str
    value: float
    said: str
    low: float = 0  # the ends of its whisker, if it has one
    high: float = 0


def speedups(rows: list[Row], colours: Colours) -> Chart | None:
    compared = [row for row in with_case_names(rows) if is_compared(row)]
    if not compared:
        return None
    [(usual, _), *others] = Counter(row["baseline"] for row in compared).most_common()
    for row in compared:
        if row["baseline"] != usual:
            row["case"] = f"over {row['baseline']}: {row['case']}"
    caption = "Further right is faster. Whiskers are 99% intervals."
    if len(compared) > MOST_BARS:
        ranked = sorted(compared, key=lambda row: -row["speedup"])
        caption += f" These are the {MOST_BARS // 2} highest and lowest of {len(compared)}."
        compared = ranked[: MOST_BARS // 2] + ranked[-MOST_BARS // 2 :]
    bars = [
        Bar(
            row["case"], _label(row), colours.of(row), row["speedup"], times_as_fast(row["speedup"]),
            row["speedup_low"] or 0, row["speedup_high"] or 0,
        )
        for row in compared
    ]  # fmt: skip
    return Chart(f"Speed-up over {usual}" + ", or as named" * bool(others), caption, _ratios(bars, bars))


def overview(standings: Sequence[tuple[Standing, Colours]]) -> list[Chart]:
    """The standings in each section, split over two charts that stand side by side."""
    kinds = Counter(device for device, _ in {(one.device, one.rows[0]["hardware"]) for one, _ in standings})
    bars = []
    for one, colours in standings[:MOST_OVERVIEW_BARS]:
        first = one.rows[0]
        place = f" on {first['hardware'] if kinds[one.device] > 1 else one.device}" * (kinds.total() > 1)
        name = f"{first['op']}{place}, over {one.baseline}"
        bars.append(Bar(name, one.label, colours.of(first), one.mean, times_as_fast(one.mean), *one.span))
    caption = "The geometric mean of an op's cases. Whiskers span them all."
    if len(standings) > len(bars):
        caption += f" These are the first {len(bars)} of {len(standings)}."
    groups = list(dict.fromkeys(bar.group for bar in bars))
    left = groups[: (len(groups) + 1) // 2]
    halves = [[bar for bar in bars if (bar.group in left) == side] for side in (True, False)]
    return [Chart("Speed-up by op", caption, _ratios(half, bars)) for half in halves if half]


def changes(tracks: list[history.Track], colours: Colours) -> Chart | None:
    tracks = [track for track in tracks if history.change(track)]
    firsts = with_case_names([track[min(history.times(track))] for track in tracks])
    bars = [
        Bar(row["case"], row["label"], colours.of(row), ratio, f"{ratio - 1:+.1%}")
        for row, track in zip(firsts, tracks, strict=True)
        if (ratio := history.change(track))
    ]
    if not bars:
        return None
    caption = "The last time over the first. Further right is slower."
    if len(bars) > MOST_BARS // 2:
        caption += f" These are the largest of {len(bars)}."
        bars = sorted(bars, key=lambda bar: -abs(math.log(bar.value)))[: MOST_BARS // 2]
    return Chart("Change in time", caption, _ratios(bars, bars))


def memory(rows: list[Row], colours: Colours) -> Chart | None:
    known = [row for row in with_case_names(rows) if row["peak_bytes"] is not None]
    if not any(row["peak_bytes"] for row in known):
        return None
    most = {case: max(row["peak_bytes"] for row in its) for case, its in grouped(known, case_of).items()}
    caption = "The most that one call took."
    if len(most) < len(known) and max(most.values()) > ONE_SCALE * min(most.values()):
        caption += " Each case has its own scale."
        scales = most
    else:
        scales = dict.fromkeys(most, max(most.values()))
    if len(known) > MOST_MEMORY_BARS:
        cases = sorted(grouped(known, case_of).values(), key=lambda its: -most[case_of(its[0])])
        largest = cases[: max(1, MOST_MEMORY_BARS // max(map(len, cases)))]
        known = [row for its in largest for row in its][:MOST_BARS]
        caption += f" {len(known)} of {sum(map(len, cases))} rows, from the largest cases."
    bars = [
        Bar(
            row["case"],
            _label(row),
            colours.of(row),
            row["peak_bytes"] / (scales[case_of(row)] or 1),
            size(row["peak_bytes"]),
        )
        for row in known
    ]
    plot, _ = _draw(bars, 0, 4)
    plot.set(xlim=(0, 1), xticks=[])
    return Chart("Peak memory", caption, canvas.as_svg(plot))


def _ratios(bars: list[Bar], scale: list[Bar]) -> str:
    """Bars from 1 on a log axis that has room for all of `scale`."""
    plot, placed = _draw(bars, 1, 24)
    ends = [end for bar in scale for end in (bar.low, bar.value, bar.high) if end]
    canvas.log_axis(plot.xaxis, [1, *ends], lambda tick: f"{tick:g}x", 1.12)
    plot.axvline(1, color=canvas.INK, linewidth=1)
    across = [end or math.nan for bar in placed.values() for end in (bar.low, bar.high, 0)]
    down = [middle for middle in placed for _ in range(3)]
    plot.plot(across, down, "|-", color=canvas.INK, linewidth=1, markersize=6)
    return canvas.as_svg(plot)


def _draw(bars: list[Bar], start: float, bottom: float) -> "tuple[Axes, dict[float, Bar]]":
    """The group's name is left of the bars, and each bar's figure and label right of them."""
    groups: dict[str, list[Bar]] = {}
    for bar in bars:
        groups.setdefault(bar.group, []).append(bar)
    placed: dict[float, Bar] = {}
    names: dict[float, str] = {}
    edges = [0.0]
    for group, its in groups.items():
        lines = textwrap.wrap(printable(group), NAME_CHARACTERS, max_lines=NAME_LINES, placeholder=" …")
        height = max(len(its) * PITCH, len(lines) * LINE) + GAP
        middle = edges[-1] + height / 2
        names |= {middle + (place - (len(lines) - 1) / 2) * LINE: line for place, line in enumerate(lines)}
        placed |= {middle + (place - (len(its) - 1) / 2) * PITCH: bar for place, bar in enumerate(its)}
        edges.append(edges[-1] + height)

    longest = max(map(len, names.values()), default=0)
    labels = {middle: _cut(printable(bar.label), CHARACTERS - longest) for middle, bar in placed.items()}
    left = 14 + CHARACTER * longest
    figures = 12 + (CHARACTER + 0.8) * max(len(bar.said) for bar in bars)
    right = figures + 12 + CHARACTER * max(map(len, labels.values()))
    plot = canvas.axes(edges[-1], left, right, bottom)
    plot.set(ylim=(edges[-1], 0), yticks=[], frame_on=False, autoscale_on=False)
    width = canvas.WIDTH - left - right
    edge = plot.get_yaxis_transform()
    plot.hlines(
        edges[1:-1], -left / width, 1 + right / width, canvas.RULE, lw=0.8, transform=edge, clip_on=False
    )
    ends, fills = [bar.value for bar in placed.values()], [bar.colour for bar in placed.values()]
    plot.hlines(list(placed), start, ends, fills, linewidth=PITCH - 6, capstyle="butt")
    for middle, line in names.items():
        plot.text(-10 / width, middle, line, ha="right", va="center_baseline", transform=edge)
    for middle, bar in placed.items():
        place = {"y": middle, "va": "center_baseline", "transform": edge}
        plot.text(1 + figures / width, s=bar.said, ha="right", weight="bold", **place)  # type: ignore[arg-type]
        plot.text(1 + (figures + 8) / width, s=labels[middle], color=canvas.FAINT, **place)  # type: ignore[arg-type]
    return plot, placed


def _label(row: Row) -> str:
    return EDITED_MARK * bool(row["manual_code"]) + str(row["label"])


def _cut(label: str, room: int) -> str:
    """Parameters come last in a label, so the middle goes."""
    half = room // 2
    return label if len(label) <= room else f"{label[: half - 3]}…{label[-half - 2 :]}"
