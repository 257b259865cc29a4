"""torch's process-wide settings, which no impl may change for its rivals or for later cases."""

import sys

import torch


class Settings:
    def __init__(self, threads: int) -> None:
        self._threads, self._dtype, self._tf32 = threads, torch.get_default_dtype(), _uses_tf32()

    def apply(self) -> None:
        """Gives torch, and Numba if it is loaded, the case's thread count."""
        if numba := sys.modules.get("numba"):
            numba.set_num_threads(min(self._threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(self._threads)  # last, since starting Numba's threads resets it

    def restore(self) -> None:
        if torch.get_num_threads() != self._threads:
            self.apply()
        if not torch.is_grad_enabled():
            torch.set_grad_enabled(True)
        if torch.get_default_dtype() != self._dtype:
            torch.set_default_dtype(self._dtype)
        if _uses_tf32() != self._tf32:
            torch.set_float32_matmul_precision("high" if self._tf32 else "highest")


def _uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
