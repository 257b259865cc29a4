"""Compiled sources on disk, keyed on the source, its headers, its flags and the compiler."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from runner.core.case import Source
from runner.system import digests
from runner.system.cache import cache_folder

DTYPE_MACRO = "OPSWEEP_DTYPE"
_INCLUDE = re.compile(rb'^\s*#\s*include\s*(?:["<]([^">\n]+)[">])?', re.MULTILINE)
_HEADERS = (".h", ".hh", ".hpp", ".cuh", ".inc", ".inl")
_INCLUDE_FLAG = re.compile(r"(-I|-isystem|-iquote|--include-path=?)(.*)")


class CompileError(Exception):
    """Its message begins at the compiler's first error. The log has all that the compiler said."""

    def __init__(self, output: str) -> None:
        lines = output.strip().splitlines()
        first = next((n for n, line in enumerate(lines) if re.search(r"error\b|undefined ref", line)), 0)
        super().__init__("\n".join(line for line in lines[first:] if re.search(r"\w", line)))
        self.add_note(output)


def built(source: Source, suffix: str, recipe: object, build: Callable[[Path], None]) -> Path:
    """`recipe` is all else that the result depends on. `build` writes the file that it is given."""
    key = digests.of_text(repr([recipe, source.function, list(map(digests.of_file, files_of(source)))]))
    path = cache_folder() / "sources" / f"{Path(source.path).stem[:100]}-{key}{suffix}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            build(draft := Path(scratch) / path.name)
            draft.replace(path)
    return path


def definitions(macros: Mapping[str, Any], dtype: torch.dtype, types: Mapping[torch.dtype, str]) -> list[str]:
    """`types` has the language's names of the 16-bit floats. A macro with no value is left undefined."""
    named = {torch.float32: "float", torch.float64: "double", **types}.get(dtype)
    defined = {DTYPE_MACRO: named, **macros}
    return [f"-D{name}={_spelt(value)}" for name, value in defined.items() if value is not None]


def include_folders(source: Source) -> list[Path]:
    """The source's own, and those that its flags name, which are relative to that."""
    folder, named = Path(source.path).parent, []
    for flag, following in zip(source.flags, (*source.flags[1:], ""), strict=False):
        if found := _INCLUDE_FLAG.fullmatch(flag):
            named.append(folder / (found[2] or following))
    return [folder, *named]


def files_of(source: Source) -> list[str]:
    """The source, the files that its flags name, and all that they may include but the system's headers."""
    folders = [*include_folders(source), *map(Path, filter(None, os.environ.get("CPATH", "").split(":")))]
    pending = [Path(source.path), *(folders[0] / flag.rpartition("=")[2] for flag in source.flags)]
    found: dict[str, None] = {}
    for file in pending:
        if os.path.isfile(file) and os.path.realpath(file) not in found:
            found[os.path.realpath(file)] = None
            for name in _INCLUDE.findall(file.read_bytes()):
                for folder in (file.parent, *folders):
                    # A name that a macro gives could be any header's.
                    headers = (
                        (one for one in sorted(folder.rglob("*")) if one.suffix in _HEADERS)
                        if not name
                        else ()
                    )
                    pending += [folder / os.fsdecode(name), *headers]
    return list(found)


def _spelt(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_spelt, value))
    return str(int(value) if isinstance(value, bool) else value)
