"""Products of a compressed 2:4 matrix and a dense one, through the cuSPARSELt library that torch ships.

torch's own call builds a plan each time, which costs far more than the product. Here plans are kept.
Results are row-major: on an H100, the default algorithm takes up to 2.7 times as long for a column-major one.
There is no search among algorithms: the default is mostly within 5% of the best, and some others fault.
"""

import ctypes
import functools
import threading
import weakref
from typing import Any, NamedTuple

import torch

from ops.backend.runtime import driver
from ops.backend.runtime.torch_private import EMPTY_STRIDED, current_stream

MOST_PLANS = 512
ALIGNMENT = 16
# The library's structures are opaque, and no version's is larger than this.
_STRUCTURE_BYTES = 16384
_TYPES = {torch.float16: 2, torch.bfloat16: 14}
_ROW_MAJOR = 2
_SUMS_IN_FLOAT32, _BIAS_POINTER = 2, 8
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)

_Address = ctypes.c_void_p
_this_thread = threading.local()


class Sizes(NamedTuple):
    """Of `(m, k) @ (k, n)`. `m` and `k` are multiples of 16, and `n` and `pitch` of 8."""

    m: int
    k: int
    n: int
    pitch: int  # of the dense operand
    dense_column_major: bool


class MatmulPlan:
    """Make it, and call it, with its device current. A bias has an entry for each of the `m` rows."""

    def __init__(self, device: int, dtype: torch.dtype, sizes: Sizes, biased: bool) -> None:
        self._device, self._lock, self._bias = device, threading.Lock(), 0
        _bind_thread_context(device)
        self._handle = handle = _handle(device)
        sparse, dense, result, self._product, choice, self._plan = (_structure() for _ in range(6))
        m, k, n, pitch = map(ctypes.c_int64, sizes[:4])
        kind = ALIGNMENT, _TYPES[dtype]
        _call("StructuredDescriptorInit", handle, sparse, m, k, k, *kind, _ROW_MAJOR, 0)
        sides = (n, k) if sizes.dense_column_major else (k, n)
        _call("DenseDescriptorInit", handle, dense, *sides, pitch, *kind, _ROW_MAJOR)
        _call("DenseDescriptorInit", handle, result, m, n, n, *kind, _ROW_MAJOR)
        operands = 0, int(sizes.dense_column_major), sparse, dense, result, result
        _call("MatmulDescriptorInit", handle, self._product, *operands, _SUMS_IN_FLOAT32)
        if biased:  # the plan's kernel depends on whether there is one
            self._set_bias(_placeholder_bias(device).data_ptr())
        _call("MatmulAlgSelectionInit", handle, choice, self._product, 0)
        _call("MatmulPlanInit", handle, self._plan, self._product, choice)
        workspace = ctypes.c_size_t()
        _call("MatmulGetWorkspace", handle, self._plan, ctypes.byref(workspace))
        self._workspace_bytes = workspace.value
        parts = [sparse, dense, result], choice, self._plan, self._product
        weakref.finalize(self, _destroy, *parts).atexit = False

    def __call__(self, compressed: int, dense: int, result: int, bias: int) -> None:
        """Takes addresses, and queues the product on torch's current stream."""
        size, stream = self._workspace_bytes, _Address(current_stream(self._device))
        workspace = EMPTY_STRIDED["cuda"]((size,), (1,), torch.uint8) if size else None
        operands = (
            _ONE,
            compressed,
            dense,
            _ZERO,
            result,
            result,
            0 if workspace is None else workspace.data_ptr(),
        )
        _bind_thread_context(self._device)
        with self._lock:
            if bias != self._bias:
                self._set_bias(bias)
            _check(_library().cusparseLtMatmul(self._handle, self._plan, *operands, stream, 1), "Matmul")

    def _set_bias(self, address: int) -> None:
        value, size = ctypes.byref(_Address(address)), ctypes.c_size_t(ctypes.sizeof(_Address))
        _call("MatmulDescSetAttribute", self._handle, self._product, _BIAS_POINTER, value, size)
        self._bias = address


plan = functools.lru_cache(MOST_PLANS)(MatmulPlan)


def why_absent(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "this GPU has no sparse tensor cores"
    return None if torch.backends.cusparselt.is_available() else "this torch is built without cuSPARSELt"


def _bind_thread_context(device: int) -> None:
    """One that has yet to call CUDA's runtime, such as autograd's, has none."""
    if not hasattr(_this_thread, "has_context"):
        driver.bind_context(device)
        _this_thread.has_context = True


def _structure() -> Any:
    return (ctypes.c_longdouble * (_STRUCTURE_BYTES // ctypes.sizeof(ctypes.c_longdouble)))()  # aligned to 16


def _destroy(matrices: list[Any], choice: Any, plan: Any, product: Any) -> None:
    """A plan points into its descriptors, so all live until here."""
    library = _library()
    library.cusparseLtMatmulPlanDestroy(plan)
    if hasattr(library, "cusparseLtMatmulAlgSelectionDestroy"):
        library.cusparseLtMatmulAlgSelectionDestroy(choice)
    for matrix in matrices:
        library.cusparseLtMatDescriptorDestroy(matrix)


@functools.cache
def _placeholder_bias(device: int) -> torch.Tensor:
    return torch.empty(ALIGNMENT, device=device)


@functools.cache
def _handle(device: int) -> Any:
    handle = _structure()
    _call("Init", handle)
    return handle


def _call(name: str, *arguments: Any) -> None:
    _check(getattr(_library(), f"cusparseLt{name}")(*arguments), name)


def _check(status: int, name: str) -> None:
    if status:
        raise RuntimeError(f"cusparseLt{name} failed with cuSPARSE's status {status}")


@functools.cache
def _library() -> ctypes.CDLL:
    """torch has loaded it, so its name is enough."""
    library, real = ctypes.CDLL("libcusparseLt.so.0"), ctypes.POINTER(ctypes.c_float)
    operands = real, _Address, _Address, real, _Address, _Address, _Address
    library.cusparseLtMatmul.argtypes = (
        _Address,
        _Address,
        *operands,
        ctypes.POINTER(_Address),
        ctypes.c_int32,
    )
    return library
