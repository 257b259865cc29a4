"""Compiles a Numba-CUDA kernel to a cubin. No GPU or driver is needed."""

import contextlib
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from cuda.bindings.nvjitlink import nvJitLinkError
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, void
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda import dispatcher

from ops.backend.layout import POOL, TENSOR_MAP, Definition
from ops.backend.runtime.driver import TENSOR_MAP_BYTES

ENTRY_POINT = re.compile(r"\.entry\s+(\w+)")
_ONLY_HOPPER = ".target sm_90a"
_ERROR_LINE = re.compile(r"(?:line (\d+); )?(?:error|fatal) +: +(.+)")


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
    if definition.starts_early:  # so what it reads may be written while it runs
        ptx = ptx.replace("ld.global.nc", "ld.global")
    return assemble(_for_hopper(ptx, definition) if definition.pool_bytes else ptx, capability)


def _for_hopper(ptx: str, definition: Definition) -> str:
    start = ptx.index(".visible .entry")
    end = ptx.index("\n)", start)
    pool = f".extern .shared .align 1024 .b8 {POOL}[];\n"
    maps = "".join(
        f",\n\t.param .align 64 .b8 {TENSOR_MAP.format(number)}[{TENSOR_MAP_BYTES}]"
        for number in range(definition.tensor_maps)
    )
    cluster = f"\n.explicitcluster\n.reqnctapercluster {definition.cluster}" if definition.cluster > 1 else ""
    heading = ptx[:start].replace(".target sm_90", _ONLY_HOPPER)
    return f"{heading}{pool}{ptx[start:end]}{maps}\n){cluster}{ptx[end + 2 :]}"


def assemble(ptx: str, capability: tuple[int, int]) -> Code:
    """NVVM may write newer PTX than the driver reads, so the driver is given machine code."""
    arch = "sm_{}{}{}".format(*capability, "a" if _ONLY_HOPPER in ptx else "")
    # A hit in the linker's own cache would leave ptxas, and so its figures, out.
    options = LinkerOptions(arch=arch, ptxas_options=["-v"], verbose=True, no_cache=True)
    try:
        linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
        cubin = bytes(linker.link("cubin").code)
    except nvJitLinkError as error:
        raise ValueError(f"the PTX does not assemble for {arch}: {_first_error(str(error), ptx)}") from error
    return Code(ptx, cubin, linker.get_info_log())


def _first_error(log: str, ptx: str) -> str:
    """The assembler's first error, with the line that it is about."""
    if not (found := _ERROR_LINE.search(log)):
        return " ".join(log.replace("\0", "").split())
    if not found[1]:
        return found[2]
    line = "".join(ptx.split("\n")[int(found[1]) - 1 :][:1])
    return f"line {found[1]}: {found[2]}: `{' '.join(line.split())}`"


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
