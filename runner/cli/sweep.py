"""A sweep, from its overrides to its table."""

import importlib
import json
import signal
import sys
from pathlib import Path

from runner.cli import say
from runner.config import command
from runner.config.catalog import Catalog
from runner.config.compose import Composer
from runner.core.errors import UsageError
from runner.core.rows import NOT_FAILED, case_of
from runner.execution import kernel_code, launch
from runner.execution.cluster.dispatch import NeverBegan
from runner.execution.sweep import Sweep
from runner.report import files, progress
from runner.results import candidates, runs, store
from runner.results.store import Run
from runner.system import interrupts


@interrupts.on_sigterm()
def main(words: list[str], catalog: Catalog, argv: list[str], as_json: bool) -> int:
    is_tuning = words[:1] == ["tune"]
    parsed = command.parse(words[is_tuning:], catalog, is_tuning)
    if not all("op" in part.axes for part in parsed.parts):
        raise UsageError(f"say which op to measure: {', '.join(f'op={op}' for op in catalog.options('op'))}")
    if as_json and not all(
        catalog.read("op", op.strip("'")).get("problem") for one in parsed.parts for op in one.axes["op"]
    ):
        raise UsageError("--format json is for problem files; for other ops, use `report RUN --format json`")
    return finish(*launch.start(parsed, Composer(catalog), argv, _load_what_shows), as_json)


def finish(run: Run, sweep: Sweep, as_json: bool = False) -> int:
    """Measures, and shows the rows that are on disk however that ends."""
    unfinished, stop = None, None
    is_tuning = any(job.get("budget") for job in run.record()["jobs"])
    try:
        with progress.bar(logs=is_tuning) as show:
            unfinished = sweep.measure(show)
    except NeverBegan:
        raise
    except (KeyboardInterrupt, UsageError) as error:
        stop = error

    results = runs.read(run.folder)
    try:
        files.write(run, results)
    except UsageError as error:
        stop = stop or error
    run.unlock()
    _show(run, results, as_json)
    tries = f" and {sum(map(len, results.searches.values()))} tries" * is_tuning
    kept = f"{len(results.rows)} rows{tries} are stored; to go on: python -m runner resume {run.name}"
    if isinstance(stop, UsageError):
        raise UsageError(f"{stop}; {kept}")
    if stop:
        say(f"Interrupted. {kept}")
        return 128 + getattr(stop, "number", signal.SIGINT)
    if unfinished:
        say(f"{unfinished}\n{kept}")
        return 1

    say(f"Results: {run.name}")
    if results.winners:
        say(f"Winners: {Path(run.name) / store.TUNED}")
    code = kernel_code.KernelCode(run, results.record)
    if count := code.dumped():
        say(f"Code of {count} kernel{'s' * (count > 1)}: {Path(run.name) / kernel_code.DUMPED}")
    elif code.dump:
        say(
            "warning: dump_code=true wrote nothing: no impl launched a CUDA kernel of opsweep's or a .cu file"
        )
    statuses = {row["status"] for row in results.rows}
    if statuses <= {"skipped"}:
        raise UsageError("nothing was measured: every impl was skipped")
    if is_tuning and not results.winners and statuses <= set(NOT_FAILED):
        raise UsageError("nothing was tuned: each impl with `params` was skipped, as its row says")
    won = {(case_of(one), one["impl"]) for one in results.winners}  # whose other configs may fail
    failed = any(
        row["status"] not in NOT_FAILED and (case_of(row), row["impl"]) not in won for row in results.rows
    )
    if unused := code.unused(results.rows, sweep.kernels):
        if not failed:
            raise UsageError(unused)
        say(f"warning: {unused}")  # an impl may have failed before it came to that kernel
    return int(failed)


def _show(run: Run, results: runs.Results, as_json: bool) -> None:
    from runner.report import terminal

    total = candidates.summary(each := candidates.of_run(results))
    if as_json:
        print(json.dumps({"run": str(run.folder), "summary": total, "candidates": each}, indent=1))
        return
    terminal.show(results.rows, console := terminal.console(sys.stdout))
    terminal.show_tuning(results.winners, results.searches, console)
    if each:
        right, faster = (f"{total[name]:,} ({total[f'share_{name}']:.0%})" for name in ("right", "faster"))
        print(f"Candidates: {len(each):,}. Right: {right}. Right and faster: {faster}.")


def _load_what_shows() -> None:
    """These take a second to import, which is free while the worker imports torch."""
    importlib.import_module("runner.report.terminal")
    importlib.import_module("runner.report.page.canvas").load()
