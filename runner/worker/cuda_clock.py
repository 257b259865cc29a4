"""Device time on a GPU, between CUDA events, without the host's launch cost."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from runner.config.schema import Timing
from runner.errors import UsageError
from runner.worker.calls import Work
from runner.worker.clock import HeldClock, OtherBuild, Probe, Subject, calls_in

FEWEST_CALLS = 3
FEWEST_SAMPLES = 2
# Less work than this on another stream, or than this share of a call, is lost in the host's jitter.
STRAY_WORK_S = 40e-6
STRAY_WORK_SHARE = 0.05
STRAY_WORK_CALLS = 10
# NVML's reasons for low clocks: the power cap, and hardware and thermal slowdowns.
THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80


class CudaClock(HeldClock):
    least_hold_s, probe_hold_s, hold_margin = 50e-6, 2e-3, 1.5

    def __init__(self, name: str) -> None:
        self._check_build()
        if not torch.cuda.is_available():
            built = torch.backends.cuda.is_built()
            raise UsageError(
                "no GPU was found" if built else "no GPU was found (this torch is built for the CPU)"
            )
        index, found = int(name.partition(":")[2] or 0), torch.cuda.device_count()
        if index >= found:
            raise UsageError(f"the last GPU is {name.partition(':')[0]}:{found - 1}")
        self.device = torch.device("cuda", index)
        self._properties = torch.cuda.get_device_properties(index)
        # An op may use every GPU that it sees, unless the job names one.
        self._occupied = [index] if ":" in name else range(found)
        self.cache_bytes = self._properties.L2_cache_size
        self._nvml = _nvml_handle(self._properties)
        self._flush: torch.Tensor | None = None
        self._capture_failed = False

    def hardware(self) -> str:
        return str(self._properties.name)

    def units(self) -> tuple[str, ...]:
        # A GPU's number depends on CUDA_VISIBLE_DEVICES and on Slurm's cgroups, and its UUID does not.
        gpus = map(torch.cuda.get_device_properties, self._occupied)
        return tuple(str(getattr(gpu, "uuid", "GPU")) for gpu in gpus)

    def facts(self) -> dict[str, str]:
        properties = self._properties
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        driver = "unknown without nvidia-ml-py"
        if self._nvml:
            driver = self._nvml[0].nvmlSystemGetDriverVersion()
        return {
            "chip": f"capability {properties.major}.{properties.minor}, "
            f"{properties.multi_processor_count} multiprocessors, {properties.total_memory / 2**30:.0f} GiB",
            "driver": f"{driver}; torch is built for {runtime}",
        }

    @contextlib.contextmanager
    def marked(self, name: str) -> Iterator[None]:
        # A pushed range belongs to one thread, and autograd launches from another.
        mark = torch.cuda.nvtx.range_start(name)
        try:
            yield
        finally:
            torch.cuda.nvtx.range_end(mark)

    def synchronize(self) -> None:
        if self._capture_failed:
            raise RuntimeError("a failed capture has left torch's stream and generator in its state")
        torch.cuda.synchronize(self.device)

    def begin_case(self) -> None:
        torch.cuda.set_device(self.device)
        if self._flush is None:
            self._flush = torch.empty(2 * self.cache_bytes // 4, dtype=torch.int32, device=self.device)
            self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Clocks only fall below the highest, which makes a hold longer, and that is harmless.
            self._cycles_per_s = getattr(self._properties, "clock_rate", 2_000_000) * 1e3

    def end_case(self) -> None:
        if torch.cuda.memory_reserved() > 8 * self.cache_bytes:
            torch.cuda.empty_cache()

    def prepare(self, subject: Subject, timing: Timing) -> None:
        probes = self._find_hold(subject, subject.call_s)
        if self._leaves_work_behind(subject) or self._works_during_the_hold(subject, probes):
            subject.notes.append("it seems to use another stream, which call_us counts and time_us does not")

    def sample(self, subject: Subject, timing: Timing, cold: bool) -> tuple[float, float]:
        samples = max(FEWEST_SAMPLES, calls_in(timing.sample_s, subject.call_s + subject.hold_s + 100e-6))
        calls = max(FEWEST_CALLS, calls_in(timing.sample_s, subject.call_s))
        times = [self._held_time(subject, cold) for _ in range(1 if timing.iters else samples)]
        return statistics.median(times), self.back_to_back(subject, calls)

    def peak_bytes(self, work: Work) -> int | None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        # Taking each of the allocator's free blocks, largest first, reaches all the memory that it can reuse.
        ours = (segment for segment in torch.cuda.memory_snapshot() if segment["device"] == self.device.index)
        stream = torch.cuda.current_stream().cuda_stream
        shared = (
            s for s in ours if s["stream"] == stream and tuple(s.get("segment_pool_id", (0, 0))) == (0, 0)
        )
        pieces = [
            min(block["size"] - start, piece)
            for segment in shared
            for block in segment["blocks"]
            if block["state"] == "inactive"
            for piece in [1 << 20 if segment["segment_type"] == "small" else block["size"]]
            for start in range(0, block["size"], piece)
        ]
        with contextlib.suppress(torch.OutOfMemoryError):
            [torch.full([size], 0xFF, dtype=torch.uint8, device=self.device) for size in sorted(pieces)[::-1]]
        self.synchronize()
        yield
        self.synchronize()

    def as_graph(self, work: Work) -> Work:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # libraries set up their workspaces at the first call on a stream
        self._capture_failed = True
        with torch.cuda.graph(graph, stream=stream):
            result = work()
        self._capture_failed = False

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def is_shared(self) -> bool:
        return len(self._ask_nvml("nvmlDeviceGetComputeRunningProcesses") or ()) > 1

    def warnings(self) -> list[str]:
        throttled = (self._ask_nvml("nvmlDeviceGetCurrentClocksThrottleReasons") or 0) & THROTTLED
        found = ["the GPU was throttled by its power or heat limit"] if throttled else []
        return [*found, "another process was using the GPU"] if self.is_shared() else found

    def _check_build(self) -> None:
        if torch.version.hip:
            raise OtherBuild("this torch is built for ROCm, whose GPUs are device=rocm")

    def _ask_nvml(self, function: str) -> Any:
        if self._nvml:
            nvml, handle = self._nvml
            with contextlib.suppress(nvml.NVMLError):
                return getattr(nvml, function)(handle)
        return None

    def _device_time(self, subject: Subject, cold: bool) -> Probe:
        """The hold lasts a fixed time, so an impl that synchronises still finishes."""
        if subject.reset:
            subject.reset()
        if cold and self._flush is not None:
            self._flush.zero_()
        torch.cuda._sleep(int(max(subject.hold_s, self.least_hold_s) * self._cycles_per_s))
        begun = time.perf_counter()
        self._start.record()
        subject.work()
        self._end.record()
        hidden, host_s = not self._start.query(), time.perf_counter() - begun
        self.synchronize()
        return self._start.elapsed_time(self._end) / 1e3, host_s, hidden

    def _works_during_the_hold(self, subject: Subject, probes: list[Probe]) -> bool:
        """Whether calls in a row take far longer than the host's and the caller's stream's work explains."""
        explained_s = min(device_s + host_s for device_s, host_s, _ in probes)
        calls = max(FEWEST_CALLS, min(STRAY_WORK_CALLS, calls_in(self.probe_hold_s, subject.call_s)))
        return (
            bool(subject.hold_s)
            and all(self.back_to_back(subject, calls) > 1.5 * explained_s for _ in range(3))
            and not self.is_shared()  # another process's turns would explain it too
        )

    def _leaves_work_behind(self, subject: Subject) -> bool:
        """Whether the device is still busy when the caller's stream has drained, three times out of three.

        After a long call, even an idle device is slow to answer. So the waits are set against others, which
        begin only when such work would be over.
        """
        least_s, waits = max(STRAY_WORK_S, STRAY_WORK_SHARE * subject.call_s), []
        for _ in range(3):
            waits.append(self._wait_after_the_stream(subject, 0.0))
            if waits[-1] < least_s:
                return False
        pause_s = self.probe_hold_s + 2 * max(waits)
        return any(min(waits) - self._wait_after_the_stream(subject, pause_s) > least_s for _ in range(3))

    def _wait_after_the_stream(self, subject: Subject, pause_s: float) -> float:
        """How long a wait for the whole device takes, `pause_s` after the caller's stream has drained."""
        calls = min(STRAY_WORK_CALLS, calls_in(self.probe_hold_s, subject.call_s))
        stream = torch.cuda.current_stream()
        torch.cuda._sleep(int(calls * subject.hold_s * self._cycles_per_s))
        for _ in range(calls):
            subject.work()
        stream.synchronize()
        resumed = time.perf_counter() + pause_s
        while (begun := time.perf_counter()) < resumed:
            pass
        self.synchronize()
        return time.perf_counter() - begun


def _nvml_handle(properties: Any) -> tuple[Any, Any] | None:
    """Without nvidia-ml-py, throttling and other processes go unreported."""
    with contextlib.suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
    return None
