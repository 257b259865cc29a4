"""The CPU."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from runner.core.errors import UsageError
from runner.system import allocator, machine
from runner.worker import torch_private
from runner.worker.devices.base import Device, Workloads
from runner.worker.impls.binding import Work

USUAL_CACHE_BYTES = 32 << 20


class CpuDevice(Device):
    def __init__(self, name: str) -> None:
        if ":" in name:
            raise UsageError(f"{name.partition(':')[0]} takes no number")
        self.torch_device, self.hardware = torch.device("cpu"), machine.processor()
        sizes = [
            path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")
        ]
        self.cache_bytes = max(
            (int(s[:-1]) << 10 for s in sizes if s.endswith("K")), default=USUAL_CACHE_BYTES
        )
        self.workloads = Workloads(self.torch_device, min(max(4 * self.cache_bytes, 1 << 27), 1 << 30))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        yield
        vars(self).pop("_beyond_the_cache", None)

    def synchronize(self) -> None:
        pass

    def flush_cache(self) -> None:
        self._beyond_the_cache.add_(1)

    def poisoned_memory(self) -> AbstractContextManager[None]:
        return allocator.poisoned()

    def peak_bytes(self, work: Work) -> int | None:
        return torch_private.cpu_peak_bytes(work)

    @functools.cached_property
    def _beyond_the_cache(self) -> torch.Tensor:
        return torch.zeros(2 * self.cache_bytes // 4, dtype=torch.float32, device=self.torch_device)
