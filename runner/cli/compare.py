"""`compare`: is one run worse than another?"""

import argparse
import sys

from runner.cli import say
from runner.cli.parser import Parser
from runner.core.errors import unknown
from runner.report import comparison as view
from runner.report import terminal
from runner.results import compare, runs
from runner.system.collector import without_collecting


@without_collecting()
def main(argv: list[str]) -> int:
    parser = Parser(
        prog="python -m runner compare",
        description="Exit with 1 if NEW is worse than OLD, and with 3 if that is undecided.",
    )
    for side in ("OLD", "NEW"):
        parser.add_argument(side, help="a run's folder, or its summary.json or results.csv")
    add_flags(parser)
    given = parser.read(argv)
    rules = rules_of(given)
    return show(compare.compare(runs.read(given.OLD), runs.read(given.NEW), rules), given.format)


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--threshold", type=_threshold, default=0.05, help="the change that matters (default: 5%%)"
    )
    parser.add_argument("--impl", action="append", default=[], help="gate these alone (a,b)")
    parser.add_argument("--metric", default="time_us", help="the column to judge (default: time_us)")
    parser.add_argument("--fail-on", choices=["slower", "unsure"], default="slower")
    parser.add_argument("--format", choices=["table", "markdown", "json"], default="table")


def rules_of(given: argparse.Namespace) -> compare.Rules:
    if given.metric not in runs.METRICS:
        raise unknown("metric", given.metric, runs.METRICS)
    impls = [name.strip() for names in given.impl for name in names.split(",") if name.strip()]
    return compare.Rules(given.metric, given.threshold, impls, given.fail_on == "unsure")


def show(comparison: compare.Comparison, form: str, gated: view.Gated | None = None) -> int:
    for warning in comparison.warnings:
        say(f"warning: {warning}")
    if form == "table":
        view.show(comparison, gated, terminal.console(sys.stdout))
    else:
        print((view.as_json if form == "json" else view.as_markdown)(comparison, gated))
    return comparison.status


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
