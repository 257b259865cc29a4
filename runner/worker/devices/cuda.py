"""An NVIDIA GPU."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from runner.core.errors import UsageError
from runner.worker.devices.base import Device, OtherBuild, Workloads
from runner.worker.devices.nvml import Nvml
from runner.worker.impls.binding import Work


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
        self._nvml = Nvml(getattr(self.properties, "uuid", ""))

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
        driver = self._nvml.driver() or "unknown without nvidia-ml-py"
        return {
            "chip": f"capability {properties.major}.{properties.minor}, "
            f"{properties.multi_processor_count} multiprocessors, {properties.total_memory / 2**30:.0f} GiB",
            "driver": f"{driver}; torch is built for {runtime}",
        }

    def is_shared(self) -> bool:
        return bool(self._nvml.is_shared())

    def warnings(self) -> list[str]:
        found = []
        for answer, what in (
            (self._nvml.is_throttled(), "the GPU was throttled by its power or heat limit"),
            (self._nvml.is_shared(), "another process was using the GPU"),
        ):
            if answer:
                found.append(what)
            elif answer is None and not torch.version.hip:
                who = "NVML cannot tell" if self._nvml.is_installed else "without nvidia-ml-py it is unknown"
                found.append(f"{who} whether {what}")
        return found

    def _check_build(self) -> None:
        if torch.version.hip:
            raise OtherBuild("this torch is built for ROCm, whose GPUs are device=rocm")

    @functools.cached_property
    def _beyond_the_cache(self) -> torch.Tensor:
        return torch.empty(2 * self.cache_bytes // 4, dtype=torch.int32, device=self.torch_device)
