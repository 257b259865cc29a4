"""Launches a CUDA C kernel on torch's current stream, with one `pack_into` and one call of the driver."""

import ctypes
import functools
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from runner.core.case import OF_A_SOURCE, SCALARS, Source
from runner.system import digests
from runner.worker import torch_private
from runner.worker.impls.sources import nvrtc
from runner.worker.impls.sources.operands import Operand, scalar, whole
from runner.worker.op_case import OpCase

# CUlaunchConfig: three sides each of the grid and the block, shared bytes, the stream, and no attributes.
_LAUNCH_CONFIG = "32sN16x"
_MOST_SHARED_BYTES = 8  # a function's attribute
_KINDS = {
    "signed char": "int8", "char": "int8", "short": "int16", "int": "int32", "long": "int64",
    "long long": "int64", "unsigned char": "uint8", "unsigned short": "uint16", "unsigned int": "uint32",
    "unsigned long": "uint64", "unsigned long long": "uint64", "float": "float32", "double": "float64",
    "bool": "bool", "__half": "float16", "__half2": "float16", "__nv_bfloat16": "bfloat16",
    "__nv_bfloat162": "bfloat16",
}  # fmt: skip


def launcher(
    source: Source, case: OpCase, macros: dict[str, Any], operands: list[Operand], names: dict[str, Any]
) -> Callable[..., None]:
    code = nvrtc.compiled(source, macros, case.dtype, torch.cuda.get_device_capability(case.device))
    codes = "".join(_fitted(source.function, code.parameters, operands))
    grid, block = (
        [whole(n, names, key) for n in (*getattr(source, key), 1, 1)[:3]] for key in ("grid", "block")
    )
    shared = whole(source.shared, names, "shared")
    function, start = _loaded(code.cubin, code.symbol, case.device, shared), _driver().cuLaunchKernelEx

    layout, geometry = struct.Struct(_LAUNCH_CONFIG + codes), struct.pack("7I", *grid, *block, shared)
    memory, size = (ctypes.c_uint64 * (layout.size // 8 + 1))(), ctypes.c_size_t(struct.calcsize(codes))
    # The keys 1 and 2 give all the arguments as one block, by its address and its size.
    first = ctypes.addressof(memory) + struct.calcsize(_LAUNCH_CONFIG)
    extra = ctypes.byref((ctypes.c_void_p * 5)(1, first, 2, ctypes.addressof(size)))
    config, pack_into, stream = (
        ctypes.byref(memory),
        layout.pack_into,
        torch_private.current_stream(case.device.index),
    )

    def launch(*values: Any) -> None:
        pack_into(memory, 0, geometry, stream(), *values)
        if (status := start(config, function, None, extra)) and 0 not in grid:
            _check(status, f"launching a grid of {grid} with blocks of {block} and {shared} shared bytes")

    vars(launch).update(ptx=code.ptx, kept=size)
    return launch


def write_ptx(work: Any, folder: Path, label: str) -> None:
    """If `work` is a CUDA source's. A digest tells builds of one label apart."""
    if ptx := getattr(getattr(getattr(work, "func", None), "launch", None), "ptx", None):
        folder.mkdir(exist_ok=True)
        name = "_".join([*re.findall(r"\w+", label[:200]), digests.of_text(ptx)[:8]])
        (folder / (name + OF_A_SOURCE)).write_text(ptx, encoding="utf-8")


def _fitted(function: str, parameters: list[str], operands: list[Operand]) -> list[str]:
    """The code in `struct` of each. Raises if they do not fit."""
    signature = f"{function}({', '.join(parameters)})"
    if len(parameters) != len(operands):
        given = ", ".join(one.name for one in operands)
        raise TypeError(
            f"{signature} takes {len(parameters)} arguments, and `args` gives {len(operands)}: {given}"
        )
    codes = [_code(parameter, one) for parameter, one in zip(parameters, operands, strict=True)]
    for place, (code, one) in enumerate(zip(codes, operands, strict=True)):
        if not code:
            raise TypeError(
                f"{one} does not fit parameter {place} of {signature}, which is {parameters[place]}"
            )
    return codes


def _code(parameter: str, operand: Operand) -> str:
    base = re.sub(r" ?\b(const|volatile|restrict)\b|\*", "", parameter).strip()
    kind = _KINDS.get(base) or _KINDS.get(
        base.rstrip("234") if base.startswith(("float", "double")) else "", ""
    )
    if operand.place is not None:
        return "N" * (parameter.count("*") == 1 and _may_point_at(kind, operand.kind))
    if "*" in parameter or base not in _KINDS or kind not in SCALARS:
        return ""
    fits = (
        operand.kind.lstrip("u") == kind.lstrip("u") or operand.kind == "int" or kind.startswith(operand.kind)
    )
    return SCALARS[scalar(operand.name, kind, operand.value).kind] if fits else ""


def _may_point_at(kind: str, dtype: str) -> bool:
    """Floats are never taken for other floats. Bytes, structs and words that hold several values are free."""
    if "float" in kind:
        return kind == dtype
    if kind.endswith(("int32", "int64")) and dtype.endswith(("int32", "int64")):
        return kind[-2:] == dtype[-2:]
    return True


@functools.cache
def _loaded(cubin: bytes, symbol: str, device: torch.device, shared: int) -> ctypes.c_void_p:
    """Into the current context, which is that of `device` throughout a case."""
    driver, module, function = _driver(), ctypes.c_void_p(), ctypes.c_void_p()
    _check(driver.cuModuleLoadData(ctypes.byref(module), cubin), "loading the kernel")
    _check(driver.cuModuleGetFunction(ctypes.byref(function), module, symbol.encode()), "finding the kernel")
    if shared:
        _check(
            driver.cuFuncSetAttribute(function, _MOST_SHARED_BYTES, shared),
            f"asking for {shared} shared bytes",
        )
    return function


def _check(status: int, doing: str) -> None:
    if status:
        _driver().cuGetErrorName(status, ctypes.byref(name := ctypes.c_char_p()))
        raise RuntimeError(f"{name.value.decode() if name.value else status} while {doing}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
