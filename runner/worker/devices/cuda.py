"""An NVIDIA GPU."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from runner.core.errors import UsageError
from runner.worker.devices.base import Device, OtherBuild, Workloads
from runner.worker.impls.binding import Work

# NVML's reasons for low clocks: the power cap, and hardware and thermal slowdowns.
THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80


class CudaDevice(Device):
    is_gpu = True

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
        self.torch_device = torch.device("cuda", index)
        self.properties = torch.cuda.get_device_properties(index)
        self.hardware, self.cache_bytes = self.properties.name, self.properties.L2_cache_size
        self.workloads = Workloads(self.torch_device, 1 << 29)
        self.has_tf32 = self.properties.major >= 8
        # An op may use every GPU that it sees, unless the job names one. A GPU's number depends on
        # CUDA_VISIBLE_DEVICES and on Slurm's cgroups, and its UUID does not.
        gpus = map(torch.cuda.get_device_properties, [index] if ":" in name else range(found))
        self.units = tuple(str(getattr(gpu, "uuid", "GPU")) for gpu in gpus)
        self.capture_failed = False
        self._nvml = _nvml_handle(self.properties)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with torch.cuda.device(self.torch_device):
            self.flush_cache()  # takes its memory before any impl does
            yield
            if torch.cuda.memory_reserved() > 8 * self.cache_bytes:
                torch.cuda.empty_cache()

    def synchronize(self) -> None:
        if self.capture_failed:
            raise RuntimeError("a failed capture has left torch's stream and generator in its state")
        torch.cuda.synchronize(self.torch_device)

    def flush_cache(self) -> None:
        self._beyond_the_cache.zero_()

    @contextlib.contextmanager
    def poisoned_memory(self) -> Iterator[None]:
        # Taking each of the allocator's free blocks, largest first, reaches all the memory that it can reuse.
        ours = (
            segment
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self.torch_device.index
        )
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
            [
                torch.full([size], 0xFF, dtype=torch.uint8, device=self.torch_device)
                for size in sorted(pieces)[::-1]
            ]
        self.synchronize()
        yield
        self.synchronize()

    def peak_bytes(self, work: Work) -> int | None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def facts(self) -> dict[str, str]:
        properties = self.properties
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        driver = "unknown without nvidia-ml-py"
        if self._nvml:
            driver = self._nvml[0].nvmlSystemGetDriverVersion()
        return {
            "chip": f"capability {properties.major}.{properties.minor}, "
            f"{properties.multi_processor_count} multiprocessors, {properties.total_memory / 2**30:.0f} GiB",
            "driver": f"{driver}; torch is built for {runtime}",
        }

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

    @functools.cached_property
    def _beyond_the_cache(self) -> torch.Tensor:
        return torch.empty(2 * self.cache_bytes // 4, dtype=torch.int32, device=self.torch_device)


def _nvml_handle(properties: Any) -> tuple[Any, Any] | None:
    """Without nvidia-ml-py, throttling and other processes go unreported."""
    with contextlib.suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
    return None
