"""What a kind of device must offer. A file of conf/device/ names a subclass as its `backend`."""

import abc
import functools
from contextlib import AbstractContextManager
from typing import Any

import torch

from runner.core.errors import UsageError
from runner.worker.checking import outputs
from runner.worker.impls.binding import Work


class OtherBuild(UsageError):
    """There is no such device because torch is built for another maker's."""


class Workloads:
    """The work that shows a device's ceilings."""

    def __init__(self, device: torch.device, copied_bytes: int) -> None:
        self._device, self._copied_bytes = device, copied_bytes

    def large_copy(self) -> tuple[Work, int]:
        """A copy that no cache holds, and the bytes that it moves."""
        source = torch.ones(self._copied_bytes // 4, dtype=torch.float32, device=self._device)
        return functools.partial(torch.empty_like(source).copy_, source), 2 * self._copied_bytes

    def least_work(self) -> Work:
        return functools.partial(torch.zeros(1, device=self._device).add_, 1)

    def matrix_product(self, side: int, dtype: torch.dtype) -> Work | None:
        """None where there is no product that shows the device's rate."""
        matrix = torch.randn(side, side, device=self._device).to(dtype)
        return functools.partial(torch.mm, matrix, matrix)


class Device(abc.ABC):
    """The constructor takes the device's name, and raises `UsageError` if there is no such device."""

    hardware: str
    torch_device: torch.device  # of a case's tensors
    cache_bytes: int  # of the last-level cache
    workloads: Workloads
    queue: Any = None  # `case.queue`
    is_gpu = False  # one that torch drives
    has_tf32 = False
    most_learnt = 1.0  # how many times as fast the device itself may get on inputs that it has seen
    # The devices that a case occupies, named alike in every process. Empty for the whole machine.
    units: tuple[str, ...] = ()

    @abc.abstractmethod
    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds a case: makes this the current device, and gives back memory afterwards."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all work on the device, and raises if the device can take no more."""

    @abc.abstractmethod
    def flush_cache(self) -> None: ...

    def forget_branches(self) -> None:  # noqa: B027
        """Overwrites what the device has learnt of the branches that recent calls took."""

    @abc.abstractmethod
    def poisoned_memory(self) -> AbstractContextManager[None]:
        """Surrounds a call that will be checked, so that memory it leaves unwritten is visibly wrong."""

    def poison_output(self, result: Any) -> None:
        outputs.poison_output(result)

    def fetch(self, result: Any, dtype: torch.dtype) -> Any:
        """A result of a case in `dtype`, with the device's own kind of array turned into tensors."""
        return result

    def peak_bytes(self, work: Work) -> int | None:
        """The most memory that one call takes from torch, its result included."""
        return None

    def facts(self) -> dict[str, str]:
        """What `doctor` says of the device, by subject."""
        return {}

    def is_shared(self) -> bool:
        """Whether another process is known to be using the device."""
        return False

    def warnings(self) -> list[str]:
        """Why times that have just been taken may not be trusted."""
        return []
