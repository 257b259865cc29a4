"""Shows that kernels compile and run on a device. The files of conf/device/ name these for `doctor`."""

from importlib import metadata
from typing import NamedTuple

import numba
import torch

from ops.backend.layout import Definition, Pointer, record
from ops.backend.runtime.checks import missing_for_cuda

_MARK = 24


class _Task(NamedTuple):
    out: Pointer


def on_cpu(device: torch.device) -> str:
    from ops.backend import cpu

    def body(task: _Task, part: int, parts: int) -> None:
        task.out[part] = _MARK

    def marking() -> Definition:
        return Definition(body, [record(_Task, out=torch.int32)])

    out = torch.zeros(2, dtype=torch.int32)
    cpu.kernel(marking)()(len(out), out.data_ptr())
    _check(out)
    return f"{numba.__version__} ran a kernel on its `{numba.threading_layer()}` threads"


def on_cuda(device: torch.device) -> str:
    if problem := missing_for_cuda():
        raise RuntimeError(problem)
    from ops.backend import cuda

    def body(task: _Task) -> None:
        task.out[0] = _MARK

    def marking() -> Definition:
        return Definition(body, [record(_Task, out=torch.int32)])

    out, kernel = torch.zeros(1, dtype=torch.int32, device=device), cuda.kernel(1)(marking)()
    kernel.compile(
        torch.cuda.get_device_capability(device)
    )  # a cached kernel would launch without a compiler
    kernel.on(device.index, 1)(out.data_ptr())
    _check(out)
    return f"{metadata.version('numba-cuda')} compiled and ran a kernel"


def _check(out: torch.Tensor) -> None:
    if not (out == _MARK).all():
        raise RuntimeError(f"a kernel that writes {_MARK} left {out.tolist()}")
