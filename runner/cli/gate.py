"""`gate`: is the working tree slower than a git revision, or than a stored run?"""

import argparse
import contextlib
import dataclasses
import logging
import re
import tempfile
from pathlib import Path

from runner.cli import compare, progress, say
from runner.cli.parser import Parser
from runner.config import command
from runner.config.catalog import Catalog
from runner.config.compose import Composer
from runner.core.errors import UsageError
from runner.execution import launch
from runner.execution.gate import Gate
from runner.execution.project import Project
from runner.execution.revision import Revision
from runner.execution.sweep import LocalSweep
from runner.report import comparison as view
from runner.report import files
from runner.results import runs
from runner.results.compare import Comparison
from runner.system import interrupts

REVISION_RUN = "revision"  # within the run's folder
FEWEST_REPEATS = 3
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


@interrupts.on_sigterm()
def main(argv: list[str]) -> int:
    parser = Parser(
        prog="python -m runner gate",
        usage="%(prog)s REVISION op=NAME [KEY=VALUE,...] [flags]",
        description="Exit with 1 if the working tree is worse than REVISION, and with 3 if undecided.",
    )
    parser.add_argument("words", nargs="*", help="a git revision, and then the overrides of a sweep")
    parser.add_argument("--config-dir", "-cd", action="append", default=[], metavar="DIR")
    parser.add_argument("--baseline", metavar="RUN", help="a stored run or summary, in place of REVISION")
    parser.add_argument(
        "--budget", type=_seconds, default=300, help="when to stop adding repeats (default: 5m)"
    )
    parser.add_argument("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)
    compare.add_flags(parser)
    given = parser.read(argv)
    words = given.words
    if not given.baseline and (not words or "=" in words[0]):
        raise UsageError("gate needs a revision first, as in `gate main op=NAME`, or --baseline RUN")
    name = None if given.baseline else words.pop(0)
    rules = dataclasses.replace(compare.rules_of(given), paired=bool(name))

    with contextlib.ExitStack() as stack:
        catalog = Catalog(given.config_dir)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opsweep-gate-")))
        baseline = Revision.copied(name, scratch) if name else runs.read(given.baseline)
        sides = _begin(words, ["gate", *argv], catalog, baseline, stack)
        gate = Gate(sides[0], sides[1] if isinstance(baseline, Revision) else baseline, rules, given.budget)
        try:
            with progress.bar() as show:
                comparison = gate.decide(show)
        finally:
            stored = [_close(side) for side in sides]
            say(f"Results: {stored[0].name}")
    old, new = stored[1] if isinstance(baseline, Revision) else baseline, stored[0]
    if name:
        _require_a_comparison(comparison, name)
    return compare.show(comparison, given.format, view.Gated(old, new, name, gate.repeats))


def _begin(
    words: list[str],
    argv: list[str],
    catalog: Catalog,
    baseline: Revision | runs.Results,
    stack: contextlib.ExitStack,
) -> list[LocalSweep]:
    """The working tree's sweep, and then the revision's. A mistake in either leaves no run behind."""

    def begun(catalog: Catalog, project: Project, out: str | None, repeats: int) -> LocalSweep:
        parsed = command.parse(words, catalog)
        if not all("op" in part.axes for part in parsed.parts):
            raise UsageError("say which op or sweep to measure, as in op=NAME")
        parsed = dataclasses.replace(parsed, repeats=max(parsed.repeats, repeats), out=out or parsed.out)
        sweep = launch.start_here(
            parsed, Composer(catalog), argv, project, is_brief=isinstance(baseline, Revision)
        )
        stack.callback(sweep.session.executor.stop)
        return sweep

    today = Project.here(catalog.folders)
    if not isinstance(baseline, Revision):
        return [begun(catalog, today, None, 1)]

    checkout, folders = str(baseline.checkout), baseline.config_dirs(catalog.folders)
    for folder in set(folders) & set(catalog.folders):
        logging.getLogger(__name__).info(
            f"{folder} is not in the revision, so both sides use it as it is now"
        )
    new = begun(catalog, dataclasses.replace(today, trees=(checkout, checkout, ())), None, FEWEST_REPEATS)
    try:
        out = str(Path(new.run.name) / REVISION_RUN)
        old = begun(Catalog(folders), baseline.project(today, folders), out, FEWEST_REPEATS)
    except UsageError as error:
        new.run.discard()
        cause = str(error).replace(f"{baseline.tree}/", "")
        raise UsageError(f"at {baseline.commit[:10]}: {cause}") from None
    old.run.amend(git_commit=baseline.commit)
    return [new, old]


def _close(sweep: LocalSweep) -> runs.Results:
    run = sweep.run
    files.write(run, results := runs.read(run.name))
    run.unlock()
    if run.folder.name != REVISION_RUN:
        run.mark_latest()
    return results


def _require_a_comparison(comparison: Comparison, revision: str) -> None:
    """A revision that cannot run here, as when it lacks a compiled extension, must not let anything pass."""
    changes = [change for change in comparison.changes if change.gated]
    if not comparison.status and not any(change.ratio for change in changes):
        reason = next(change.old["reason"] for change in changes if change.old and change.verdict == "fixed")
        raise UsageError(f"nothing could be timed at {revision}: {reason}")


def _seconds(typed: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([smh]?)", typed)):
        raise argparse.ArgumentTypeError(f"expected a time such as 90s or 5m, not '{typed}'")
    return float(found[1]) * _SECONDS[found[2]]
