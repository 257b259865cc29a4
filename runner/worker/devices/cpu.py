"""The CPU."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from runner.core.errors import UsageError
from runner.system import allocator, cpu
from runner.worker import torch_private
from runner.worker.devices.base import Device, Workloads
from runner.worker.impls.binding import Work

# Sorting so many new numbers on each thread mispredicts more branches than a predictor holds.
SORTED_TO_FORGET = 1 << 15


class CpuDevice(Device):
    # Some of what a branch predictor has learnt survives `forget_branches`. In full it is worth up to 2.7x.
    most_learnt = 3.0

    def __init__(self, name: str) -> None:
        if ":" in name:
            raise UsageError(f"{name.partition(':')[0]} takes no number")
        self.torch_device, self.hardware = torch.device("cpu"), cpu.name()
        self.cache_bytes = cpu.last_level_cache_bytes()
        self.workloads = Workloads(
            self.torch_device, max(min(4 * self.cache_bytes, 1 << 30), self.cache_bytes, 1 << 27)
        )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        yield
        vars(self).pop("_beyond_the_cache", None)

    def synchronize(self) -> None:
        pass

    def flush_cache(self) -> None:
        self._beyond_the_cache.add_(1)

    def forget_branches(self) -> None:
        generator, size = torch.Generator(), (torch.get_num_threads(), SORTED_TO_FORGET)
        generator.seed()
        torch.rand(size, generator=generator, dtype=torch.float64, device=self.torch_device).sort(stable=True)

    def poisoned_memory(self) -> AbstractContextManager[None]:
        return allocator.poisoned()

    def peak_bytes(self, work: Work) -> int | None:
        return torch_private.cpu_peak_bytes(work)

    @functools.cached_property
    def _beyond_the_cache(self) -> torch.Tensor:
        return torch.zeros(2 * self.cache_bytes // 4, dtype=torch.float32, device=self.torch_device)
