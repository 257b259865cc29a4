"""torch's process-wide settings, which no impl may change for its rivals or for later cases."""

import contextlib
import sys

import torch


class Settings:
    def __init__(self, threads: int) -> None:
        self._threads, self._dtype, self._tf32 = threads, torch.get_default_dtype(), _uses_tf32()
        self._cudnn = {}
        for name in ("benchmark", "deterministic", "allow_tf32"):
            with contextlib.suppress(RuntimeError):  # torch refuses to say once its newer switches are used
                self._cudnn[name] = getattr(torch.backends.cudnn, name)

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

    def end_case(self) -> None:
        """cuDNN's switches last for a case, so that a `setup` can set them."""
        for name, value in self._cudnn.items():
            setattr(torch.backends.cudnn, name, value)


def _uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
