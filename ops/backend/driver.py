"""The few calls of CUDA's driver that launching needs.

They go through ctypes, which passes a launch's arguments as they are. `cuda.bindings` converts each one, and
its search for functions newer than the driver shows up as errors in compute-sanitizer.
"""

import ctypes
import functools
from collections.abc import Callable

INVALID_CONTEXT = 201


def load(cubin: bytes, name: str, device: int) -> ctypes.c_void_p:
    """The kernel called `name` in `cubin`."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    library = _library()
    check(library.cuCtxPushCurrent_v2(_primary_context(device)), f"selecting cuda:{device}")
    try:
        check(library.cuModuleLoadData(ctypes.byref(module), cubin), f"loading {name}")
        check(library.cuModuleGetFunction(ctypes.byref(function), module, name.encode()), f"finding {name}")
    finally:
        library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    return function


def launch() -> Callable[..., int]:
    return _library().cuLaunchKernelEx


def bind_context(device: int) -> None:
    check(_library().cuCtxSetCurrent(_primary_context(device)), f"selecting cuda:{device}")


def check(status: int, doing: str) -> None:
    if status:
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(f"CUDA error while {doing}: {name.value.decode() if name.value else status}")


@functools.cache
def _primary_context(device: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    check(_library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), f"opening cuda:{device}")
    return context


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
