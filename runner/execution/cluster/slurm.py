"""Follows and cancels the jobs that submitit submits.

submitit itself follows them with `sacct`, and so waits for ever for a killed job where Slurm keeps no
accounts. Hydra's launcher gives up at the first killed job, while the others run on.
"""

import contextlib
import io
import logging
import os
import subprocess
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from runner.core.errors import UsageError

_log = logging.getLogger(__name__)
# Slurm's default MaxArraySize allows no more.
MOST_IN_AN_ARRAY = 1000
_ENDED = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "TIMEOUT",
)  # fmt: skip
# Reasons for waiting that end by themselves.
_ORDINARY = ("None", "Priority", "Resources", "JobArrayTaskLimit", "BeginTime", "Prolog")


class NoAnswer(UsageError):
    """Slurm's controller cannot be asked."""


class _Submitted(BaseException):
    """Leaves Hydra's launcher as it begins to wait."""


@dataclass(frozen=True)
class State:
    name: str
    reason: str

    @property
    def ended(self) -> bool:
        return self.name in _ENDED

    @property
    def stuck(self) -> bool:
        return self.name == "PENDING" and self.reason not in _ORDINARY


@contextlib.contextmanager
def submitting(submitted: Callable[[str], None]) -> Iterator[None]:
    """Surrounds a multirun, and ends it once its jobs are queued. An array's id precedes its jobs'."""
    from submitit import SlurmJob
    from submitit.core.core import InfoWatcher
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    class Watcher(InfoWatcher):
        def register_job(self, job_id: str) -> None:
            submitted(job_id)

        def is_done(self, job_id: str, mode: str = "standard") -> bool:
            raise _Submitted

    usual = SlurmJob.watcher
    SlurmJob.watcher = Watcher()  # type: ignore[assignment]
    try:
        # submitit prints sbatch's complaint before it raises it.
        with contextlib.redirect_stderr(io.StringIO()) as printed, contextlib.suppress(_Submitted):
            yield
        for line in printed.getvalue().splitlines():
            _log.info(line)
    except (FailedJobError, FailedSubmissionError) as error:
        raise UsageError(
            f"Slurm refused the jobs: {_one_line(str(error))}; "
            "`sinfo` shows what it offers, and the keys of hydra.launcher say what to ask for"
        ) from None
    finally:
        SlurmJob.watcher = usual


def states(ids: Collection[str]) -> dict[str, State]:
    """Slurm forgets a job some minutes after its end."""
    if not ids:
        return {}
    options = ["--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%r"]
    done = _call("squeue", *options, f"--jobs={','.join(arrays(ids))}")
    if done.returncode and "Invalid job id" not in done.stderr:
        raise NoAnswer(f"squeue failed: {_one_line(done.stderr)}")
    lines = (line.strip().split("|", 2) for line in done.stdout.splitlines())
    return {fields[0]: State(*fields[1:]) for fields in lines if len(fields) == 3}


def cancel(ids: Collection[str]) -> None:
    named = " ".join(arrays(ids))
    done = _call("scancel", "--quiet", *arrays(ids))
    if done.returncode:
        _log.warning(f"scancel failed ({_one_line(done.stderr)}); to end the jobs: scancel {named}")
    else:
        _log.info(f"Cancelled Slurm job {named}.")


def arrays(ids: Collection[str]) -> list[str]:
    return list(dict.fromkeys(one.partition("_")[0] for one in ids))


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    # Such variables as SQUEUE_PARTITION would hide jobs.
    environment = {
        key: text for key, text in os.environ.items() if not key.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        return subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", f"{error.strerror}; run this on a login node")


def _one_line(text: str) -> str:
    lines = (line.removeprefix("sbatch: ").removeprefix("error: ").strip() for line in text.splitlines())
    return "; ".join(filter(None, lines))[:400]
