"""The few calls of CUDA's driver that launches and copies need.

They go through ctypes, which passes a launch's arguments as they are. `cuda.bindings` converts each one, and
its search for functions newer than the driver shows up as errors in compute-sanitizer.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator

INVALID_CONTEXT = 201
TENSOR_MAP_BYTES = 128
MOST_PITCH = 2**31 - 1
# One end of a CUDA_MEMCPY2D: x and y, the kind of memory, a host address, an address, an array and the pitch.
_END = "16xI4x8xN8xN"
_COPY_2D = struct.Struct(f"{_END}{_END}NN")
_UNIFIED_MEMORY = 4
_MOST_POOL_BYTES = 8
_UNSIGNED, _SWIZZLES, _FETCHES = {1: 0, 8: 4}, {0: 0, 32: 1, 64: 2, 128: 3}, {128: 2, 256: 3}


def load(cubin: bytes, name: str, device: int, pool_bytes: int = 0) -> ctypes.c_void_p:
    """The kernel called `name` in `cubin`. Its launches may ask for so much shared memory."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with _context(device) as library:
        check(library.cuModuleLoadData(ctypes.byref(module), cubin), f"loading {name}")
        check(library.cuModuleGetFunction(ctypes.byref(function), module, name.encode()), f"finding {name}")
        if pool_bytes:
            check(library.cuFuncSetAttribute(function, _MOST_POOL_BYTES, pool_bytes), f"sizing {name}")
    return function


def launch() -> Callable[..., int]:
    return _library().cuLaunchKernelEx


def copy(source: int, target: int, size: int, stream: int, device: int) -> None:
    """Queues a copy between any two kinds of memory on a stream of `device`."""
    with _context(device) as library:
        check(library.cuMemcpyAsync(*map(ctypes.c_size_t, (target, source, size, stream))), "copying")


def copy_rows(
    source: tuple[int, int], target: tuple[int, int], width: int, rows: int, stream: int, device: int
) -> None:
    """Like `copy`, for rows of `width` bytes. Each end is an address and a pitch in bytes."""
    request = _COPY_2D.pack(_UNIFIED_MEMORY, *source, _UNIFIED_MEMORY, *target, width, rows)
    with _context(device) as library:
        check(library.cuMemcpy2DAsync_v2(request, ctypes.c_size_t(stream)), "copying rows")


def tensor_map(
    device: int,
    address: int,
    sides: tuple[int, int],
    pitch: int,
    box: tuple[int, int],
    unit: int,
    swizzle: int,
    fetch: int,
) -> bytes:
    """Describes a matrix to Hopper's copy engine. Sizes are (width, height), in elements of `unit` bytes.

    L2 reads `fetch` bytes of memory at a time.
    """
    buffer = ctypes.create_string_buffer(TENSOR_MAP_BYTES + 64)
    start = -ctypes.addressof(buffer) % 64
    matrix = ctypes.c_void_p(address), struct.pack("2Q", *sides), struct.pack("Q", pitch)
    boxes = struct.pack("2I", *box), struct.pack("2I", 1, 1), 0, _SWIZZLES[swizzle], _FETCHES[fetch], 0
    with _context(device) as library:
        status = library.cuTensorMapEncodeTiled(
            ctypes.byref(buffer, start), _UNSIGNED[unit], 2, *matrix, *boxes
        )
    check(status, "describing a matrix")
    return buffer.raw[start : start + TENSOR_MAP_BYTES]


def bind_context(device: int) -> None:
    check(_library().cuCtxSetCurrent(_primary_context(device)), f"selecting cuda:{device}")


def check(status: int, doing: str) -> None:
    if status:
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(f"CUDA error while {doing}: {name.value.decode() if name.value else status}")


@contextlib.contextmanager
def _context(device: int) -> Iterator[ctypes.CDLL]:
    library = _library()
    check(library.cuCtxPushCurrent_v2(_primary_context(device)), f"selecting cuda:{device}")
    try:
        yield library
    finally:
        library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _primary_context(device: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    check(_library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), f"opening cuda:{device}")
    return context


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
