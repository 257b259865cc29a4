"""`python -m docs.figures RUN...`"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

from docs.figures import capture, commands, models, page, tables
from docs.figures.lookup import Absent, Lookup
from runner.core.errors import UsageError
from runner.report.text import counted
from runner.results.runs import Results, read

PAGE = Path(__file__).parents[1] / "performance.md"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m docs.figures", description="Rewrite each table that the runs fill."
    )
    parser.add_argument("RUN", nargs="*", help="a run's folder or summary; a later one wins")
    parser.add_argument("--commands", action="store_true", help="time the commands of the last table too")
    parser.add_argument("--quality", action="store_true", help="calibrate a language model, for its table")
    parser.add_argument(
        "--capture", action="store_true", help="capture and replay four steps, for their table"
    )
    parser.add_argument("--page", type=Path, default=PAGE)
    arguments = parser.parse_args(argv)
    try:
        text = arguments.page.read_text(encoding="utf-8")
        runs = [read(run) for run in arguments.RUN]
        whole = [run for run in runs if {row["op"] for row in run.rows} <= set(models.TIMED)]
        runs = [run for run in runs if not any(run is one for one in whole)]
        makers: dict[str, Callable[[], str]] = {
            name: functools.partial(_from_rows, table, runs) for name, table in tables.TABLES.items() if runs
        }
        makers |= {
            f"{op}_{device}": functools.partial(models.timed, op, device, whole)
            for op in sorted({row["op"] for run in whole for row in run.rows})
            for device in ("cpu", "cuda")
        }
        if arguments.quality:
            makers["quality"] = models.quality
        if arguments.capture:
            makers[f"capture_{capture.device()}"] = capture.table
        if arguments.commands:
            makers["commands"] = commands.table
        rewritten = 0
        for name, make in makers.items():
            try:
                text = page.replace(text, name, make())
                rewritten += 1
            except Absent as absent:
                print(f"{name} is kept as it was: {absent}", file=sys.stderr)
        if not rewritten:
            raise UsageError("these runs fill no table")
        arguments.page.write_text(text, encoding="utf-8")
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{counted(rewritten, 'table')} rewritten in {arguments.page}", file=sys.stderr)
    return 0


def _from_rows(table: tables.Table, runs: list[Results]) -> str:
    lookup = Lookup(runs)
    lines = list(table(lookup))
    return page.markdown(lines, lookup.origins())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
