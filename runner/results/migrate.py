"""Brings what an earlier release stored up to today's format. Reading never changes the files."""

from typing import Any

FORMAT_VERSION = 2

Record = dict[str, Any]

_CLOCKS = {
    "runner.worker.cpu_clock.CpuClock": ("cpu.CpuDevice", "wall.WallTimer"),
    "runner.worker.cuda_clock.CudaClock": ("cuda.CudaDevice", "cupti.CuptiTimer"),
    "runner.worker.rocm_clock.RocmClock": ("rocm.RocmDevice", "cuda_events.CudaEventTimer"),
    "runner.worker.opencl_clock.OpenClClock": ("opencl.OpenClDevice", "opencl_events.OpenClEventTimer"),
}
_ONLY_CLOCK = {"cpu": "wall", "cuda": "events", "rocm": "events", "opencl": "events"}


def to_current(record: Record, version: int) -> Record:
    """`record` is a run's, a launched job's or a summary."""
    for step in _STEPS[max(version, 1) - 1 :]:
        step(record)
    return record | {"format_version": FORMAT_VERSION}


def row_to_current(row: Record) -> Record:
    """A time that names no clock is from format 1, in which each device had only one."""
    if row["status"] == "ok" and not row["clock"]:
        row["clock"] = _ONLY_CLOCK.get(row["device"].partition(":")[0], "")
    return row


def _from_1(record: Record) -> None:
    """A device named one `clock`, where it now names a `backend` and a `timer`.

    No op had marked its structured inputs, so the rest of such a run is checked without probes, and a
    GPU is timed by events, as it began.
    """
    for job in record.get("jobs", ()):
        record["own_ops"] = None
        job["op"]["probes"] = False
        job.setdefault("timing", {})["clock"] = "events"
        if classes := _CLOCKS.get(job["device"].pop("clock", None)):
            job["device"]["backend"] = f"runner.worker.devices.{classes[0]}"
            job["device"]["timer"] = f"runner.worker.timers.{classes[1]}"


_STEPS = (_from_1,)
