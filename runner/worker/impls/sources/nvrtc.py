"""Compiles a CUDA C kernel. NVRTC and CUDA's headers come from wheels, and no GPU or toolkit is needed."""

import ctypes
import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from runner.core.case import Source
from runner.worker.impls.sources import builds

_TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
_HEADER_OF = {torch.float16: "cuda_fp16.h", torch.bfloat16: "cuda_bf16.h"}
# The linker's name of an instance of this template spells out the kernel's parameters.
_SIGNATURE = b"\ntemplate <class opsweep_type> __global__ void opsweep_signature() {}\n"
_INTEGERS = "#include <cuda/std/cstdint>\n" + "".join(
    f"using cuda::std::{sign}int{bits}_t;" for sign in ("", "u") for bits in (8, 16, 32, 64, "ptr")
)
# NVRTC has none of the host's headers. What kernels take from these is built in, or is in libcu++.
_STAND_INS = (
    dict.fromkeys(("stdint.h", "cstdint"), _INTEGERS)
    | dict.fromkeys(("float.h", "cfloat"), "#include <cuda/std/cfloat>")
    | dict.fromkeys(("limits.h", "climits"), "#include <cuda/std/climits>")
    | dict.fromkeys(
        ("math.h", "cmath"), "#ifndef INFINITY\n#define INFINITY __int_as_float(0x7f800000)\n#endif"
    )
    | dict.fromkeys(
        ("stdio.h", "cstdio", "stddef.h", "cstddef", "stdlib.h", "assert.h", "cassert", "cuda.h"), ""
    )
)


class Code(NamedTuple):
    symbol: str
    parameters: list[str]  # their types, as in `float const*`
    ptx: str
    cubin: bytes


def compiled(source: Source, macros: dict[str, Any], dtype: torch.dtype, capability: tuple[int, int]) -> Code:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc
    except ImportError:
        raise ImportError("a .cu source needs opsweep's `cuda` extra, or `cuda12` for CUDA 12") from None
    headers = filter(None, map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl", "nvcc")))
    options = [
        "--gpu-architecture=sm_{}{}{}".format(*capability, "a" * (capability >= (9, 0))),
        *(f"-I{folder}" for folder in (*builds.include_folders(source), *headers)),
        *builds.definitions(macros, dtype, _TYPES),
        *source.flags,
    ]
    text = Path(source.path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    if dtype in _HEADER_OF and builds.DTYPE_MACRO.encode() in text:
        options.append(f"--pre-include={_HEADER_OF[dtype]}")

    def build(target: Path) -> None:
        code = _compile(nvrtc, text, source, options)
        target.write_bytes(json.dumps(code[:-1]).encode() + b"\n" + code.cubin)

    return _read(builds.built(source, ".cubin", (options, nvrtc.nvrtcVersion()[1:]), build))


@functools.lru_cache(256)
def _read(path: Path) -> Code:
    texts, _, cubin = path.read_bytes().partition(b"\n")
    symbol, parameters, ptx = json.loads(texts)
    return Code(symbol, parameters, ptx, cubin)


def _compile(nvrtc: Any, text: bytes, source: Source, options: list[str]) -> Code:
    contents = [f"#pragma once\n{content}\n".encode() for content in _STAND_INS.values()]
    _, program = nvrtc.nvrtcCreateProgram(
        text + _SIGNATURE,
        os.fsencode(Path(source.path).name),
        len(contents),
        contents,
        [*map(str.encode, _STAND_INS)],
    )

    def fetched(what: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        names = [source.function.encode(), f"opsweep_signature<decltype(&{source.function})>".encode()]
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name)
        if nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))[0]:
            log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise builds.CompileError(log.replace("__nv_name_map", "`function`"))
        symbol, signature = (nvrtc.nvrtcGetLoweredName(program, name)[1] for name in names)
        return Code(
            symbol.decode(), _parameters(signature), fetched("PTX").rstrip(b"\0").decode(), fetched("CUBIN")
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _parameters(signature: bytes) -> list[str]:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    listed = demangle(signature, None, None, None).decode().partition("(*)(")[2].removesuffix(")>()")
    found, depth = [""], 0
    for character in listed:
        depth += (character in "<(") - (character in ">)")
        if character == "," and not depth:
            found.append("")
        else:
            found[-1] += character
    return [one.strip() for one in found if one]
