"""What NVML knows of a GPU: its driver, whether it is throttled, and who else uses it."""

import contextlib
from typing import Any

# NVML's reasons for low clocks: the power cap, and hardware and thermal slowdowns.
THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
# The second is the deprecated name of the first.
_REASONS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")


class Nvml:
    """Each answer is None where NVML cannot give it."""

    def __init__(self, uuid: object) -> None:
        self._nvml: Any = None
        self._handle = self._card = None
        with contextlib.suppress(Exception):  # the package or the library is missing
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
        # A MIG device is a part of a card, and the clocks are the card's.
        self._handle = self._card = self._ask("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}")
        if self._handle is None:
            self._handle = self._ask("nvmlDeviceGetHandleByUUID", f"MIG-{uuid}")
            self._card = self._ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", self._handle)

    @property
    def is_installed(self) -> bool:
        return self._nvml is not None

    def driver(self) -> str | None:
        version: str | None = self._ask("nvmlSystemGetDriverVersion")
        return version

    def is_throttled(self) -> bool | None:
        answers = (self._ask(function, self._card) for function in _REASONS)
        return next((bool(reasons & THROTTLED) for reasons in answers if reasons is not None), None)

    def is_shared(self) -> bool | None:
        processes = self._ask("nvmlDeviceGetComputeRunningProcesses", self._handle)
        return None if processes is None else len(processes) > 1

    def _ask(self, function: str, *args: Any) -> Any:
        if self._nvml and all(arg is not None for arg in args):
            with contextlib.suppress(AttributeError, self._nvml.NVMLError):
                return getattr(self._nvml, function)(*args)
        return None
