"""A worker process's policy for glibc's allocator. With another C library these functions do nothing."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -4, -6
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

SYSTEM_POLICY = "the system's own"
POLICY = "glibc keeps freed memory until the case ends" if _libc else SYSTEM_POLICY


def keep_freed_memory() -> None:
    """Otherwise a call's time depends tenfold on whether its output's pages must be faulted in anew.

    It cannot be undone, so it is never done to a Python caller's process.
    """
    if _libc:
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release() -> None:
    if _libc:
        _libc.malloc_trim(0)


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """Fills new allocations with 0xFF, which is NaN in every float format and -1 in signed integers."""
    if _libc:
        _libc.mallopt(_M_PERTURB, 0x100)  # glibc fills with the complement of the low byte
    try:
        yield
    finally:
        if _libc:
            _libc.mallopt(_M_PERTURB, int(os.environ.get("MALLOC_PERTURB_") or 0))
