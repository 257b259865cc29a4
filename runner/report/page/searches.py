"""Charts of a run's searches: the best time against tries, and which parameters matter."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from runner.core.rows import NOT_FAILED, as_json
from runner.report.page import canvas
from runner.report.page.chart import PALETTE, Chart
from runner.report.text import describe_cases, duration, printable
from runner.results.tuned import Record

HEIGHT, BAR = 240, 26


def progress(searches: Sequence[list[Record]]) -> Chart | None:
    timed = [tries for tries in searches if any("time_us" in one for one in tries)]
    if not (shown := timed[: len(PALETTE)]):
        return None
    plot = canvas.axes(HEIGHT, 76, 26, 42)
    names = [
        name or tries[0]["impl"]
        for name, tries in zip(describe_cases([its[0] for its in shown])[1], shown, strict=True)
    ]
    reached: list[float] = []
    for tries, colour in zip(shown, PALETTE, strict=False):
        times, numbers = [one.get("time_us", math.inf) for one in tries], range(1, len(tries) + 1)
        best = list(itertools.accumulate(times, min))
        plot.plot(numbers, times, ".", color=colour, alpha=0.3, markersize=5)
        plot.step(numbers, best, where="post", color=colour, linewidth=1.8)
        reached += filter(math.isfinite, best)
    plot.set(xlabel="tries", ylabel="time", xlim=(0, max(map(len, shown)) + 1))
    plot.locator_params("x", integer=True)
    canvas.log_axis(plot.yaxis, reached, duration, 1.5)
    caption = "A line is the best time so far, and a dot is one try. These times are the search's rough ones."
    caption += f" These are the first {len(shown)} of {len(timed)} searches." * (len(timed) > len(shown))
    failed = Counter(one["status"] for tries in shown for one in tries if one["status"] not in NOT_FAILED)
    if failed:
        caption += f" Failed tries: {', '.join(f'{count} {status}' for status, count in failed.items())}."
    return Chart(
        "Best time against tries", caption, canvas.as_svg(plot), dict(zip(names, PALETTE, strict=False))
    )


def parameters(searches: Sequence[list[Record]]) -> Chart | None:
    if not (each := list(filter(None, map(importances, searches)))):
        return None
    shares = {name: float(np.mean([one.get(name, 0) for one in each])) for name in each[0]}
    names = sorted(shares, key=shares.__getitem__)
    plot = canvas.axes(BAR * len(names), 150, 50, 10)
    bars = plot.barh(range(len(names)), [shares[name] for name in names], 0.65, color=PALETTE[0])
    plot.bar_label(bars, [f"{shares[name]:.0%}" for name in names], padding=4)
    plot.set(
        xticks=[], xlim=(0, 1), yticks=range(len(names)), yticklabels=[printable(one)[:22] for one in names]
    )
    plot.spines[:].set_visible(False)
    caption = "How much of the spread of the tries' log times each one explains that the others do not."
    return Chart("Which parameters matter", caption, canvas.as_svg(plot))


def importances(tries: Sequence[Record]) -> dict[str, float]:
    """What a sum of one effect for each param explains less without that param. Empty with too few tries."""
    timed = [one for one in tries if "time_us" in one]
    logs = np.log([one["time_us"] for one in timed])
    if len(timed) < 3 or not logs.std():
        return {}
    values = {name: np.array([as_json(one["params"][name]) for one in timed]) for name in timed[0]["params"]}
    indicators = {name: its[:, None] == np.unique(its) for name, its in values.items()}

    def unexplained(without: str | None) -> float:
        terms = np.column_stack(
            [np.ones(len(logs)), *(one for name, one in indicators.items() if name != without)]
        )
        weights, _, rank, _ = np.linalg.lstsq(terms, logs)
        # For each degree of freedom, or a param would gain just from having many values.
        return (
            float(np.sum((terms @ weights - logs) ** 2) / (len(logs) - rank))
            if rank < len(logs)
            else math.nan
        )

    if math.isnan(whole := unexplained(None)):
        return {}
    return {name: min(max((unexplained(name) - whole) / logs.var(ddof=1), 0), 1) for name in values}
