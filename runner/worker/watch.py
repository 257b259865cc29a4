"""Keeps the worker's deadline, and its life, tied to the parent."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

from runner.protocol import Beacon, Step

TICK_S = 0.2
_PR_SET_PDEATHSIG = 1
# Code that is on the stack only while something is being compiled or imported.
_COMPILERS = (
    "importlib._bootstrap",
    "numba/core/compiler",
    "numba/cuda/compiler",
    "numba/cuda/cudadrv/nvvm",
    "torch/_dynamo/convert_frame",
    "torch/_inductor/async_compile",
    "torch/_inductor/compile_fx",
    "torch/utils/cpp_extension",
    "triton/compiler/",
    "triton/runtime/build",
    "triton/testing",
)


def die_with(parent: int) -> None:
    """Has the system kill this process when `parent` dies, and before any other when memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != parent:
        os._exit(1)


class Watcher:
    """Announces each step, and stops the step's clock while a known compiler is at work."""

    def __init__(self, beacon: Beacon) -> None:
        self._beacon, self._parent = beacon, os.getppid()
        self._compile_left_s = 0.0
        threading.Thread(target=self._watch, name="opsweep-watcher", daemon=True).start()

    def begin(self, step: Step, index: int, allowed_s: float, compile_s: float) -> None:
        self._compile_left_s = compile_s
        self._beacon.begin(step, index, allowed_s)

    def _watch(self) -> None:
        while os.getppid() == self._parent:
            before = time.monotonic()
            time.sleep(TICK_S)
            if self._compile_left_s > 0 and _is_compiling():
                elapsed = time.monotonic() - before
                self._compile_left_s -= elapsed
                self._beacon.extend(elapsed)
        os.killpg(0, signal.SIGKILL)


def _is_compiling() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if any(compiler in frame.f_code.co_filename for compiler in _COMPILERS):
            return True
        frame = frame.f_back
    return False
