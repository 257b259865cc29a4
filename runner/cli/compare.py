"""`compare`: is one run worse than another?"""

import argparse
import sys

from runner.cli import say
from runner.cli.parser import Parser
from runner.core.errors import unknown
from runner.report import comparison as view
from runner.report import terminal
from runner.results import compare, runs


def main(argv: list[str]) -> int:
    parser = Parser(prog="python -m runner compare", description="Exit with 1 if NEW is worse than OLD.")
    for side in ("OLD", "NEW"):
        parser.add_argument(side, help="a run's folder, or its summary.json or results.csv")
    parser.add_argument(
        "--threshold", type=_threshold, default=0.05, help="the change that matters (default: 5%%)"
    )
    parser.add_argument("--impl", action="append", default=[], help="gate these (a,b); the rest are controls")
    parser.add_argument("--metric", default="time_us", help="the column to judge (default: time_us)")
    parser.add_argument("--fail-on", choices=["slower", "unsure"], default="slower")
    parser.add_argument("--format", choices=["table", "markdown", "json"], default="table")
    arguments = parser.read(argv)

    if arguments.metric not in runs.METRICS:
        raise unknown("metric", arguments.metric, runs.METRICS)
    impls = [name.strip() for names in arguments.impl for name in names.split(",") if name.strip()]
    old, new = runs.read(arguments.OLD), runs.read(arguments.NEW)
    comparison = compare.compare(
        old, new, arguments.metric, arguments.threshold, impls, arguments.fail_on == "unsure"
    )
    for warning in comparison.warnings:
        say(f"warning: {warning}")
    if arguments.format == "table":
        view.show(comparison, terminal.console(sys.stdout))
    else:
        print((view.as_json if arguments.format == "json" else view.as_markdown)(comparison))
    return int(any(map(comparison.fails, comparison.changes)))


def _threshold(typed: str) -> float:
    """`5%`, `5` and `0.05` are the same: a bare number is a fraction below 1, and a percentage from 1 up."""
    try:
        number = float(typed.removesuffix("%"))
    except ValueError:
        number = -1.0
    if not 0 <= number < 1e6:
        raise argparse.ArgumentTypeError(f"expected a percentage such as 5%, not '{typed}'")
    if 0.2 <= number < 1 and not typed.endswith("%"):
        say(f"warning: --threshold {typed} is {number:.0%}; write {typed}% if you mean that")
    return number / 100 if typed.endswith("%") or number >= 1 else number
