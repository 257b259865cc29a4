"""Matplotlib, set up to draw small SVG figures quickly, whatever the user's settings."""

import contextlib
import importlib
import io
import logging
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

WIDTH = 580  # a figure's units are about the page's pixels
INK, FAINT, RULE = "#1c2433", "#66718a", "#e4e8f0"
TICK_ROOM = {"x": 46, "y": 28}  # the least between two ticks
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, in the page's font
    "svg.hashsalt": "opsweep",  # the same rows give the same page
    "text.parse_math": False,
    "text.color": INK,
    "font.size": 11,
    "axes.edgecolor": RULE,
    "axes.facecolor": "none",
    "axes.labelcolor": FAINT,
    "axes.axisbelow": True,
    "axes.titley": 1.0,  # or each figure measures all its text to place a title
    "figure.facecolor": "none",
    "grid.color": RULE,
    "xtick.labelcolor": FAINT,
    "ytick.labelcolor": FAINT,
    "xtick.bottom": False,
    "ytick.left": False,
}


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Silent: a cache that cannot be written, or a glyph that a font lacks, does the page no harm."""
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    # No backend is used, but the import fails if this names one that is not installed.
    backend = os.environ.pop("MPLBACKEND", None)
    try:
        with warnings.catch_warnings(action="ignore"):
            import matplotlib

            with matplotlib.rc_context():
                matplotlib.rcdefaults()
                matplotlib.rcParams.update(_STYLE)
                yield
    finally:
        logger.setLevel(level)
        if backend is not None:
            os.environ["MPLBACKEND"] = backend


def load() -> None:
    """Imports what drawing needs. A failure is reported when there is something to draw."""
    with contextlib.suppress(Exception), drawing():
        importlib.import_module("matplotlib.figure")
        importlib.import_module("matplotlib.backends.backend_svg")


def axes(height: float, left: float, right: float, bottom: float) -> "Axes":
    """The margins are fixed, since fitting them to the text would draw each figure twice."""
    from matplotlib.figure import Figure

    top = 6
    figure = Figure(figsize=(WIDTH / 72, (height + top + bottom) / 72), dpi=72)
    whole = height + top + bottom
    return figure.add_axes((left / WIDTH, bottom / whole, (WIDTH - left - right) / WIDTH, height / whole))


def log_axis(
    axis: "Axis", values: Iterable[float], label: Callable[[float], str], margin: float = 1.3
) -> None:
    """Spans the values, with a few round ticks."""
    numbers = list(values)
    low, high = min(numbers) / margin, max(numbers) * margin
    owner: Any = axis.axes
    letter = "x" if axis is owner.xaxis else "y"
    owner.set(**{f"{letter}scale": "log"})
    axis.set_ticks([], minor=True)
    length = owner.bbox.width if letter == "x" else owner.bbox.height
    ticks = _ticks(low, high, int(length / TICK_ROOM[letter]))
    axis.set_ticks(ticks, [re.sub(r"\.0+(?!\d)|(\.\d*[1-9])0+(?!\d)", r"\1", label(tick)) for tick in ticks])
    owner.set(**{f"{letter}lim": (low, high)})
    axis.grid(True)


def as_svg(plot: "Axes") -> str:
    """An element for the page, without the names and the style sheet that would clash there."""
    figure: Any = plot.figure
    figure.savefig(
        text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = text.getvalue()
    svg = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r">\s+<", "><", svg)


def _ticks(low: float, high: float, most: int) -> list[float]:
    from matplotlib import ticker

    decades = math.log10(high / low)
    locator: ticker.Locator = ticker.MaxNLocator(max(1, most // 2), steps=[1, 2, 5, 10])
    if decades > 0.7:
        fitting = (subs for subs in ((1, 2, 5), (1, 3)) if decades * len(subs) * 1.1 <= most)
        locator = ticker.LogLocator(subs=next(fitting, (1,)), numticks=most + 2)
    return [float(tick) for tick in locator.tick_values(low, high) if low <= tick <= high]
