"""A C or C++ function, built by the machine's compiler.

It is called through a few generated lines. So the compiler itself converts the scalars and refuses arguments
that do not fit, and the function needs no `extern "C"`.
"""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from runner.core.case import Source
from runner.system import cpu
from runner.worker.impls.sources import builds
from runner.worker.impls.sources.operands import Operand
from runner.worker.op_case import OpCase

FLAGS = ("-O3", "-march=native", "-fPIC", "-shared", "-fvisibility=hidden", "-Wl,--no-undefined")
_TYPES = {torch.float16: "_Float16", torch.bfloat16: "__bf16"}
# How each scalar reaches the generated lines. The others go as the widest signed integer.
_PASSED = {"uint64": ("unsigned long long", ctypes.c_ulonglong)} | dict.fromkeys(
    ("float", "float32", "float64"), ("double", ctypes.c_double)
)
_CALLER = """\
#include "{file}"
#line 1 "the call that `args` describes"
#ifdef __cplusplus
struct opsweep_pointer {{
    void* opsweep_address;
    template <class opsweep_type> operator opsweep_type*() const {{ return (opsweep_type*)opsweep_address; }}
    operator bool() const = delete;
}};
#define OPSWEEP_POINTER(address) opsweep_pointer{{address}}
extern "C"
#else
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic error "-Wimplicit-function-declaration"
#define OPSWEEP_POINTER(address) address
#endif
__attribute__((visibility("default"))) void opsweep_call({parameters}) {{ {function}({arguments}); }}
"""


def launcher(
    source: Source, case: OpCase, macros: dict[str, Any], operands: list[Operand], names: dict[str, Any]
) -> Callable[..., None]:
    file, is_c = Path(source.path), source.path.endswith(".c")
    passed: list[tuple[str, Any]] = [
        ("void*", ctypes.c_void_p)
        if one.place is not None
        else _PASSED.get(one.kind, ("long long", ctypes.c_longlong))
        for one in operands
    ]
    caller = _CALLER.format(
        file=file.name,
        function=source.function,
        parameters=", ".join(f"{kind} opsweep_{n}" for n, (kind, _) in enumerate(passed)),
        arguments=", ".join(
            f"opsweep_{n}" if one.place is None else f"OPSWEEP_POINTER(opsweep_{n})"
            for n, one in enumerate(operands)
        ),
    )
    compiler, version = _compiler(
        *(("CC", "cc") if is_c else ("CXX", "c++")), os.environ.get("CC" if is_c else "CXX")
    )
    has_threads = any(b"omp" in Path(one).read_bytes() for one in builds.files_of(source))
    command = [
        *compiler,
        *FLAGS,
        *["-fopenmp"] * has_threads,
        *builds.definitions(macros, case.dtype, _TYPES),
    ]
    command += ["-x", "c" if is_c else "c++", "-", "-x", "none", *source.flags, "-lm"]

    def build(target: Path) -> None:
        done = subprocess.run(
            [*command, "-o", target],
            input=caller,
            cwd=file.parent,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise builds.CompileError(done.stderr)

    library = builds.built(source, ".so", (command, caller, version, cpu.name()), build)
    function = ctypes.CDLL(str(library)).opsweep_call
    function.argtypes, function.restype = [kind for _, kind in passed], None
    return function


@functools.cache
def _compiler(variable: str, usual: str, named: str | None) -> tuple[list[str], bytes]:
    """Its command and its version."""
    if not shutil.which((command := shlex.split(named or usual))[0]):
        raise FileNotFoundError(
            f"there is no compiler `{command[0]}`; install one, or name it in ${variable}"
        )
    return command, subprocess.run([*command, "--version"], capture_output=True).stdout
