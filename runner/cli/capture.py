"""`capture`: from one step of a model to a config folder of its operators."""

import functools
import shlex
import sys

from runner.cli.parser import Parser
from runner.core.step import Step
from runner.execution import capture
from runner.report import capture as view
from runner.report import terminal
from runner.report.text import printable
from runner.system import interrupts


@interrupts.on_sigterm()
def main(argv: list[str]) -> int:
    parser = Parser(
        prog="python -m runner capture",
        description="Rank the operators of a model's step, and write benchmarks for them.",
        epilog="The step is called several times, in a worker process.",
    )
    parser.add_argument("step", metavar="MODULE.step", help="a function that takes no arguments")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--modules", action="append", default=[], metavar="CLASS,...", help="capture these modules whole"
    )
    parser.add_argument("--top", type=int, metavar="N", help="write the N longest operators")
    parser.add_argument("--share", type=float, help=f"or this share of their time (default: {capture.SHARE})")
    parser.add_argument("--data", action="store_true", help="write the weights and the data too")
    given = parser.read(argv)
    modules = ",".join(given.modules).split(",")
    request = capture.Request.checked(given.out, modules, given.top, given.share, given.data)
    step = capture.capture(
        functools.partial(capture.record_in_worker, given.step, request), request, view.as_markdown
    )
    show(step, given.out)
    return int(not step.captured_share)


def show(step: Step, out: str) -> None:
    console = terminal.console(sys.stdout)
    console.print(printable(view.headline(step)) + "\n", style="bold")
    for grid in (view.ranking(step), view.refusals(step)):
        if grid.lines:
            terminal.show_whole(grid, console)
    for line in view.remarks(step):
        console.print(printable(line), soft_wrap=True)
    if step.captured_share:
        console.print(
            f"To measure them: python -m runner --config-dir {shlex.quote(out)} sweep=captured",
            soft_wrap=True,
        )
