"""Compiles a Numba-CUDA kernel to a cubin. No GPU or driver is needed."""

import contextlib
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, void
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda import dispatcher

from ops.backend.layout import Definition

ENTRY_POINT = re.compile(r"\.entry\s+(\w+)")


@dataclass(frozen=True)
class Code:
    ptx: str
    cubin: bytes
    resources: str  # what ptxas says of registers, shared memory and spills


def compile_kernel(
    definition: Definition, name: str, capability: tuple[int, int], launch_bounds: tuple[int, int]
) -> Code:
    """Compiles `definition` into a kernel called `name`."""
    with global_compiler_lock, _numba_cuda_for(capability):
        ptx, _ = cuda.compile(
            definition.body,
            void(*definition.records),
            device=False,
            abi="numba",
            cc=capability,
            launch_bounds=launch_bounds,
        )
    [mangled] = ENTRY_POINT.findall(ptx)
    ptx = ptx.replace(mangled, name)

    # NVVM may write newer PTX than the driver reads, so the driver is given machine code.
    options = LinkerOptions(arch="sm_{}{}".format(*capability), ptxas_options=["-v"], verbose=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    return Code(ptx, bytes(linker.link("cubin").code), linker.get_info_log())


@contextlib.contextmanager
def _numba_cuda_for(capability: tuple[int, int]) -> Iterator[None]:
    # numba-cuda 0.30 names np.row_stack, which NumPy 2.5 removed.
    vars(np).setdefault("row_stack", np.vstack)
    # It compiles a kernel's helpers for the current device, whatever `cc` says.
    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = original
