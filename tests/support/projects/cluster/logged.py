"""An op that logs when its worker is active, and a device that only some jobs have."""

import os
import time
from pathlib import Path

import torch

from runner import UsageError
from runner.worker.devices.cpu import CpuDevice


def _job():
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID", "-")


def _log(case):
    with Path("log").open("a") as file:
        print(time.monotonic(), os.getpid(), _job(), case.dtype, case.shape.n, file=file)


def begin(case):
    """Waits for as long as there is a file named after the case."""
    _log(case)
    hold = Path(f"hold-{str(case.dtype).removeprefix('torch.')}-{case.shape.n}")
    if hold.exists():
        hold.write_text(f"{os.getpid()} {os.getppid()} {_job()}\n")
    while hold.exists():
        time.sleep(0.05)


def logging_neg(case, x):
    _log(case)  # a setup runs before the timing, and again after it
    return torch.neg


def wrong_in_double(x):
    return x if x.element_size() == 8 else -x


class Card(CpuDevice):
    def __init__(self, name):
        if "CARD" not in os.environ:
            raise UsageError("no card was found")
        super().__init__(name)
        self.hardware, self.units = os.environ["CARD"], (os.environ["CARD"],)
