"""CUPTI's records of what a GPU did. CUPTI belongs to the whole process.

Once attached, it slows every launch by about 1 µs until it is finalised, even with all its records off. But
a CUDA graph that it has traced fails, and takes the context with it, if it is replayed after that.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from runner.core.errors import describe

# A new buffer is cleared after each flush: one of 8 MB takes 5 ms.
BUFFER_BYTES = 1 << 18
# So many records fit one. CUPTI would hand a full buffer over while an impl is being timed.
MOST_WAITING = 600
_PLAIN, _FORCED = 0, 1


class Unavailable(Exception):
    pass


class Record(NamedTuple):
    start_ns: int
    end_ns: int
    launch: int  # rises with each launch
    name: str  # empty for a copy or a fill

    @property
    def is_kernel(self) -> bool:
        return bool(self.name)


class Tracer:
    def __init__(self, cupti: Any) -> None:
        self._cupti, kind = cupti, cupti.ActivityKind
        self._kinds = kind.CONCURRENT_KERNEL, kind.MEMCPY, kind.MEMCPY2, kind.MEMSET
        self._records: list[Record] = []
        self._saw_a_graph = False
        self._lent_buffers = 0
        self.is_pinned = False  # whether it has traced a graph that may be replayed

    def attach(self) -> None:
        """It takes 15 ms, and must not run in the background: a kernel loaded meanwhile is never traced."""
        try:
            self._require_no_other_tool()
            self._cupti.activity_register_callbacks(self._lend, self._take)
            with self.recording():
                torch.empty(1, device="cuda").fill_(1)
                torch.cuda.synchronize()
            records = self.flush()
        except Unavailable:
            raise
        except Exception as error:  # the bindings raise several kinds, some of them when the library loads
            raise Unavailable(f"CUPTI does not start ({describe(error)})") from None
        if not records:
            self.detach(graphs_are_gone=True)
            raise Unavailable("CUPTI records nothing on this device")

    def detach(self, graphs_are_gone: bool) -> None:
        self.is_pinned |= self._saw_a_graph and not graphs_are_gone
        self._saw_a_graph = False
        if not self.is_pinned:
            with contextlib.suppress(Unavailable, RuntimeError):  # the device may be lost
                self._require_no_other_tool()
                torch.cuda.synchronize()
                self._cupti.finalize()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        for kind in self._kinds:
            self._cupti.activity_enable(kind)
        try:
            yield
        finally:
            for kind in self._kinds:
                self._cupti.activity_disable(kind)

    def flush(self) -> list[Record]:
        """What was launched in the recordings since the last flush and has ended, in order of launch."""
        # A forced flush costs the next launch 0.2 ms. A plain one keeps a buffer with unfinished work.
        self._cupti.activity_flush_all(_PLAIN)
        if self._lent_buffers or not self._records:
            self._cupti.activity_flush_all(_FORCED)
        records, self._records = self._records, []
        return sorted(records, key=lambda one: one.launch)

    def _require_no_other_tool(self) -> None:
        """Another tool would lose its records to us, and may have traced graphs of its own."""
        try:
            self._cupti.unsubscribe(self._cupti.subscribe(lambda *_: None, None))
        except self._cupti.cuptiError as error:
            if error.status != self._cupti.Result.ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
                raise
            raise Unavailable("a profiler or a sanitizer is using CUPTI in this process") from None

    def _lend(self) -> tuple[int, int]:
        self._lent_buffers += 1
        return BUFFER_BYTES, 0

    def _take(self, activities: list[Any]) -> None:
        self._lent_buffers -= 1
        for one in activities:
            if (kind := one.kind) in self._kinds:
                self._saw_a_graph |= bool(one.graph_id)
                name = (one.name or "kernel") if kind == self._kinds[0] else ""
                if 0 < (start := one.start) <= (end := one.end):
                    self._records.append(Record(start, end, one.correlation_id, name))


@functools.cache
def tracer() -> Tracer:
    try:
        from cupti import cupti
    except ImportError:
        raise Unavailable("cupti-python is not installed; opsweep's `cuda` extra has it") from None
    return Tracer(cupti)
