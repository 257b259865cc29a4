"""The command line. Each command imports what it needs, so that a mistake is reported at once."""

import argparse
import io
import os
import signal
import sys
from typing import NoReturn

from runner.errors import UsageError, suggest, unknown

USAGE = """\
usage: python -m runner op=NAME [KEY=VALUE,...] [--config-dir DIR]
       python -m runner sweep=NAME | list [OP] | doctor | report RUN... | compare OLD NEW | resume RUN

`list` names the ops, and `--help` the keys."""
_COMMANDS = ("list", "doctor", "report", "compare", "resume")
# Flags with which Hydra prints something and runs no job.
_HYDRA_SWITCHES = (
    ("--help", "-h"),
    ("--hydra-help",),
    ("--version",),
    ("--resolve",),
    ("--shell-completion", "-sc"),
)
_HYDRA_OPTIONS = (("--cfg", "-c"), ("--package", "-p"), ("--info", "-i"))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def read(self, argv: list[str]) -> argparse.Namespace:
        """Flags may stand anywhere."""
        arguments, rest = self.parse_known_intermixed_args(argv)
        for word in rest:
            if word.startswith("-"):
                raise unknown("flag", word, self._option_string_actions)
            self.error(f"unexpected argument '{word}'")
        return arguments


def main() -> int:
    argv = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        if argv[:1] == ["compare"]:
            return _compare(argv[1:])
        if argv[:1] == ["report"]:
            return _report(argv[1:])
        if argv[:1] == ["resume"]:
            return _resume(argv[1:])
        return _configured(argv)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _configured(argv: list[str]) -> int:
    """The commands that read YAML."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    parser.add_argument("--multirun", "-m", "--run", "-r", action="store_true")  # every command is a multirun
    for names in _HYDRA_SWITCHES:
        parser.add_argument(*names, action="append_const", dest="switches", const=names[0], default=[])
    for names in _HYDRA_OPTIONS:
        parser.add_argument(*names, **({"nargs": "?", "const": "all"} if "-i" in names else {}))  # type: ignore[arg-type]
    arguments = parser.read(argv)
    words, flags = arguments.words, arguments.switches
    flags += [f"{name}={value}" for name, _ in _HYDRA_OPTIONS if (value := getattr(arguments, name[2:]))]
    if not words and not flags:
        print(USAGE, file=sys.stderr)
        return 2

    from runner import listing
    from runner.config import command, source
    from runner.config.catalog import Catalog

    catalog = Catalog(arguments.config_dir)
    source.install(catalog)
    if words[:1] == ["list"] and not flags:
        if len(words) > 2:
            raise UsageError("list takes at most one op")
        print(
            listing.one_op(words[1].removeprefix("op="), catalog)
            if words[1:]
            else listing.everything(catalog)
        )
        return 0
    if words[:1] == ["doctor"] and not flags:
        if words[1:]:
            raise UsageError(f"doctor takes only --config-dir, not '{words[1]}'")
        from runner import doctor

        return doctor.main(catalog)
    if "--help" in flags:
        print(listing.help_text(catalog))
        return 0
    if words and words[0] in ("report", "compare", "resume"):
        raise UsageError(f"{words[0]} must come first, and needs no --config-dir")
    if words and "=" not in words[0] and not words[0].startswith("~"):
        valid = [*_COMMANDS, *(f"op={op}" for op in catalog.options("op"))]
        raise UsageError(f"unknown command '{words[0]}'{suggest(words[0], valid)}")

    from runner import launch, sweep

    if "--shell-completion" in flags:
        launch.hydra_main([*flags, *words])
        return 0
    parsed = command.parse(words, catalog)
    if flags:
        launch.describe(parsed, catalog, flags)
        return 0
    if not all("op" in multirun.axes for multirun in parsed.multiruns):
        raise UsageError(f"say which op to measure: {', '.join(f'op={op}' for op in catalog.options('op'))}")
    return sweep.start(parsed, catalog, argv)


def _resume(argv: list[str]) -> int:
    parser = _Parser(prog="python -m runner resume", description="Measure what a run lacks.")
    parser.add_argument("RUN", help="a run's folder, such as outputs/latest")
    folder = parser.read(argv).RUN

    from runner import sweep

    return sweep.resume(folder)


def _report(argv: list[str]) -> int:
    parser = _Parser(
        prog="python -m runner report",
        description="Print stored rows, and draw their page again. Several runs make a history.",
        epilog="A NAME is a column, or a field of shape, params or metrics, such as shape.rows.",
    )
    parser.add_argument("RUN", nargs="+", help="a run's folder, or its summary.json or results.csv")
    parser.add_argument("--format", choices=["table", "csv", "json", "markdown"], default="table")
    parser.add_argument(
        "--where", action="append", default=[], metavar="TEST", help="NAME=A,B, or with != < <= > >= or ~"
    )
    for flag, does in (
        ("--columns", "print these alone, a line for each row"),
        ("--pivot", "make a column of each value of these"),
        ("--index", "with --pivot: a line for each value of these (default: all that tell cases apart)"),
    ):
        parser.add_argument(flag, type=_names, action="extend", default=[], metavar="NAME,...", help=does)
    parser.add_argument(
        "--value", metavar="NAME", help="with --pivot: what the cells hold (default: time_us)"
    )
    parser.add_argument("--html", metavar="FILE", help="write the page here, and not in the run's folder")
    given = parser.read(argv)
    if given.pivot and given.columns:
        raise UsageError("--columns does not go with --pivot; use --index and --value")
    if not given.pivot and (given.index or given.value):
        raise UsageError(f"{'--index' if given.index else '--value'} needs --pivot")
    if given.html is not None and not given.html.lower().endswith((".html", ".htm")):
        raise UsageError(f"--html needs a file name that ends in .html, not '{given.html}'")

    from runner.results import report

    return report.main(
        report.Request(
            given.RUN, given.format, given.where, given.columns, given.pivot, given.index,
            given.value or "time_us", given.html,
        )
    )  # fmt: skip


def _names(typed: str) -> list[str]:
    if not (names := [name.strip() for name in typed.split(",") if name.strip()]):
        raise argparse.ArgumentTypeError("expected names, with commas between")
    return names


def _compare(argv: list[str]) -> int:
    parser = _Parser(prog="python -m runner compare", description="Exit with 1 if NEW is worse than OLD.")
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

    from runner.results import compare, compare_view, frame, text

    if arguments.metric not in frame.METRICS:
        raise unknown("metric", arguments.metric, frame.METRICS)
    impls = [name.strip() for names in arguments.impl for name in names.split(",") if name.strip()]
    old, new = frame.read(arguments.OLD), frame.read(arguments.NEW)
    comparison = compare.compare(
        old, new, arguments.metric, arguments.threshold, impls, arguments.fail_on == "unsure"
    )
    for warning in comparison.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    console = text.console()
    if arguments.format == "table":
        compare_view.show(comparison, console)
    else:
        print((compare_view.as_json if arguments.format == "json" else compare_view.as_markdown)(comparison))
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
        print(
            f"warning: --threshold {typed} is {number:.0%}; write {typed}% if you mean that", file=sys.stderr
        )
    return number / 100 if typed.endswith("%") or number >= 1 else number
