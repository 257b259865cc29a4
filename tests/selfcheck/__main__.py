"""Prints each claim beside what was measured, and exits with 1 if any does not hold."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from tests.selfcheck import experiments, tuning
from tests.selfcheck.experiments import ROOT, Bench

EXPERIMENTS = experiments.EXPERIMENTS | tuning.EXPERIMENTS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.selfcheck", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="EXPERIMENT", help=f"any of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--device", action="append", help="default: the CPU, and the GPU if there is one")
    parser.add_argument("--jobs", type=int, default=1, help="runs of `make regress`, or of `gate`, at once")
    parser.add_argument("--trials", type=int, default=20, help="runs of `gate` for each claim")
    parser.add_argument("--problems", type=Path, metavar="DIR", help="KernelBench files, for `problems`")
    arguments = parser.parse_args()
    for name in set(arguments.names) - EXPERIMENTS.keys():
        parser.error(f"there is no experiment '{name}'")

    (ROOT / "outputs").mkdir(exist_ok=True)
    folder, failed = Path(tempfile.mkdtemp(prefix="selfcheck_", dir=ROOT / "outputs")), False
    for device in arguments.device or ["cpu", *["cuda"] * torch.cuda.is_available()]:
        bench = Bench(device, folder / device, arguments.jobs, arguments.trials, arguments.problems)
        bench.folder.mkdir()
        for name in arguments.names or EXPERIMENTS:
            for finding in EXPERIMENTS[name](bench):
                failed |= not finding.holds
                print(
                    f"{'ok' if finding.holds else 'MISSED':6} {device}: {finding.claim}: {finding.measured}",
                    flush=True,
                )
    print(f"Runs: {folder}", file=sys.stderr)
    return int(failed)


sys.exit(main())
