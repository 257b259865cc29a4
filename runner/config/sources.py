"""Reads the keys of an impl whose code is a C, C++ or CUDA C file."""

import re
from pathlib import Path
from typing import Any

from runner.config import inputs, op_schema
from runner.config.catalog import Catalog
from runner.config.schema import Config
from runner.core.case import SCALARS, Source
from runner.core.errors import UsageError, unknown
from runner.core.expressions import Expression

LOADER = "runner.worker.impls.sources.load"
_UNQUOTED = '; within braces, put a range in quotes, as in {A: "range(1, 4)"}'
_LAUNCH_KEYS = ("grid", "block", "shared")


def parse(level: Config, at: str, op_file: Path, catalog: Catalog) -> Source:
    path = inputs.find_file(level["source"], (".c", ".cpp", ".cc", ".cu"), f"{at}.source", op_file)
    outputs = [
        _output(entry, f"{at}.outputs[{place}]", op_file, catalog)
        for place, entry in enumerate(level.get("outputs", ()))
    ]
    counts = {"out": len(outputs)} | ({"in": len(level["inputs"])} if type(level["inputs"]) is list else {})
    args = [_argument(one, f"{at}.args[{n}]", counts) for n, one in enumerate(level.get("args", ()))]
    launch = {key: level[key] for key in _LAUNCH_KEYS if key in level}
    function = level.get("function", Path(path).stem)
    source = Source(
        path, function, outputs, args if "args" in level else None, level.get("flags", ()), **launch
    )

    if not re.fullmatch(r"[A-Za-z_][\w:]*(<.*>)?", function):
        raise UsageError(f"{at}: '{function}' is no function's name; give one under `function`")
    if source.is_cuda and not (source.grid and source.block):
        raise UsageError(f"{at}: a CUDA kernel needs `grid` and `block`")
    for key in () if source.is_cuda else launch:
        raise UsageError(f"{at}: `{key}` is for a CUDA kernel, and {level['source']} is no .cu file")
    if not outputs and not level.get("inplace"):
        raise UsageError(f"{at} has no result: give it `outputs`, or list what it writes under `inplace`")
    for name in (*level.get("kwargs", ()), *level.get("params", ())):
        if not name.isidentifier():
            raise UsageError(f"{at}: '{name}' cannot be the name of a macro" + _UNQUOTED * name.endswith(")"))
    for key in ("compile", "backward"):
        if level.get(key, False) not in (False, None):
            raise UsageError(f"{at}: `{key}` does not go with `source`")
    for one in source.expressions:
        _checked(one, at)
    return source


def _output(entry: Any, at: str, op_file: Path, catalog: Catalog) -> dict[str, Any]:
    if not isinstance(entry, dict) or "size" not in entry:
        raise UsageError(f"{at}: write an output as {{size: [...]}}")
    for key in entry.keys() - (valid := ("size", "dtype", "strides", "distribution")):
        raise unknown("key", key, valid, at)
    if entry.get("distribution", "zeros") not in ("zeros", "ones"):
        raise UsageError(f"{at}: an output begins unwritten, or with the distribution `zeros` or `ones`")
    parsed: dict[str, Any] = inputs.parse({"distribution": "zeros"} | entry, at, op_file, catalog)
    return {key: parsed[key] for key in entry}


def _argument(given: Any, at: str, counts: dict[str, int]) -> str | tuple[str, Expression]:
    if isinstance(given, str) and (found := re.fullmatch(r"(in|out)(\d+)", given)):
        if int(found[2]) >= counts.get(found[1], int(found[2]) + 1):
            raise UsageError(f"{at}: there is no {given}; the {found[1]}puts count from 0")
        return given
    if not isinstance(given, dict) or len(given) != 1:
        raise UsageError(f"{at}: expected in0, out0 or a scalar such as {{int32: n}}, not {given!r:.80}")
    [(typed, value)] = given.items()
    kind = {"int": "int32", "float": "float32", "double": "float64", "size_t": "uint64"}.get(typed, typed)
    if kind not in SCALARS:
        raise unknown("type", typed, SCALARS, at)
    return kind, _checked(int(value) if isinstance(value, bool) else value, at)


def _checked(expression: Any, at: str) -> Any:
    try:
        return op_schema.expression(expression)
    except ValueError as error:
        raise UsageError(f"{at}: {error}") from None
