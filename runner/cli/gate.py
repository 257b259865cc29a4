"""`gate`: is the working tree slower than a git revision, or than a stored run?"""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runner.cli import compare, say
from runner.cli.parser import Parser
from runner.config import command, schema
from runner.config.catalog import Catalog
from runner.config.compose import Composer
from runner.core.errors import UsageError, unknown
from runner.core.outcome import SOURCES
from runner.execution import launch
from runner.execution.gate import Gate
from runner.execution.project import Project
from runner.execution.revision import Revision
from runner.execution.sweep import LocalSweep
from runner.report import comparison as view
from runner.report import files, progress
from runner.results import runs
from runner.system import interrupts

REVISION_RUN = "revision"  # within the run's folder
FEWEST_REPEATS = 3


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
        sides = _begin(words, ["gate", *argv], catalog, baseline, rules.impls, stack)
        gate = Gate(sides[0], sides[1] if isinstance(baseline, Revision) else baseline, rules, given.budget)
        try:
            with progress.bar() as show:
                comparison = gate.decide(show)
        finally:
            stored = [_close(side) for side in sides]
            say(f"Results: {stored[0].name}")
    old, new = stored[1] if isinstance(baseline, Revision) else baseline, stored[0]
    if isinstance(baseline, Revision):
        comparison.warnings.extend(_shared_code(baseline, old))
    return compare.show(comparison, given.format, view.Gated(old, new, name, gate.repeats))


def _begin(
    words: list[str],
    argv: list[str],
    catalog: Catalog,
    baseline: Revision | runs.Results,
    gated: Sequence[str],
    stack: contextlib.ExitStack,
) -> list[LocalSweep]:
    """The working tree's sweep, and then the revision's. A mistake in either leaves no run behind."""

    def begun(catalog: Catalog, project: Project, out: str | None, repeats: int) -> LocalSweep:
        parsed = command.parse([_known_there(word, catalog) for word in words] if out else words, catalog)
        if not all("op" in part.axes for part in parsed.parts):
            raise UsageError("say which op or sweep to measure, as in op=NAME")
        least = repeats if parsed.repeats == 1 or isinstance(baseline, Revision) else 1
        parsed = dataclasses.replace(
            parsed, repeats=max(parsed.repeats, least), out=out or parsed.out, checks_names=not out
        )
        sweep = launch.start_here(
            parsed, Composer(catalog), argv, project, is_brief=isinstance(baseline, Revision)
        )
        stack.callback(sweep.session.executor.stop)
        names = [impl.name for case in sweep.cases for impl in case.impls]
        for name in () if out else set(gated).difference(names):
            sweep.run.discard()
            raise unknown("impl", name, names)
        return sweep

    today = Project.here(catalog.folders)
    if not isinstance(baseline, Revision):
        return [begun(catalog, today, None, max((row["repeats"] or 1 for row in baseline.rows), default=1))]

    checkout, folders = str(baseline.checkout), baseline.config_dirs(catalog.folders)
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


def _known_there(word: str, catalog: Catalog) -> str:
    """An op that the revision lacks has rows that appear, and must not stop the others."""
    key, _, names = word.partition("=")
    known = [name for name in names.split(",") if name in catalog.options("op")] if key == "op" else []
    return f"op={','.join(known)}" if known else word


def _shared_code(revision: Revision, old: runs.Results) -> list[str]:
    """A warning for each config folder that served both sides, unless it holds all the code."""
    shared = [one for one in old.record["config_dirs"] if not Path(one).is_relative_to(revision.tree.parent)]
    if shared and not any(Path(file).is_relative_to(revision.tree) for file in old.record.get(SOURCES, ())):
        raise UsageError(f"both sides ran the same code: {', '.join(shared)} is not in the revision")
    return [f"{folder} is not in the revision, so both sides used it as it is now" for folder in shared]


def _seconds(typed: str) -> float:
    if (found := schema.seconds(typed + "s" * typed[-1:].isdigit())) is None:
        raise argparse.ArgumentTypeError(f"expected a time such as 90s or 5m, not '{typed}'")
    return found
