"""The YAML files of every config group: the user's folders first, then the built-in one."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config.files import read_yaml
from runner.errors import UsageError, unknown

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has conf/ inside the package, and a checkout has it alongside.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("op", "shape", "dtype", "device", "timing", "sweep")
# The key under which an op or a shape remembers its file, for error messages.
FILE = "_file_"


class Catalog:
    def __init__(self, folders: Sequence[str | Path] = ()) -> None:
        self.folders = tuple(Path(folder).expanduser().resolve() for folder in folders)
        for folder in self.folders:
            _check_folder(folder)
        self._groups: dict[str, dict[str, Path]] = {}

    def options(self, group: str) -> dict[str, Path]:
        """The files of a group by name. A user's file hides a built-in one."""
        if group not in self._groups:
            found: dict[str, Path] = {}
            for folder in (BUILT_IN, *reversed(self.folders)):
                found |= _yaml_files(folder / group)
            self._groups[group] = dict(sorted(found.items()))
        return self._groups[group]

    def subgroups(self, group: str) -> list[str]:
        folders = (folder / group for folder in (BUILT_IN, *self.folders))
        names = {
            child.name
            for folder in folders
            if folder.is_dir()
            for child in folder.iterdir()
            if child.is_dir()
        }
        return sorted(names if group else names & {*GROUPS, "hydra"})

    def read(self, group: str, name: str) -> dict[str, Any]:
        return dict(_read(self.options(group)[self.resolve(group, name)]))

    def resolve(self, group: str, typed: str) -> str:
        """The option that `typed` means: its name, in any letter case, or one of its `aliases`."""
        options = self.options(group)
        if typed in options:
            return typed
        names = {name.lower(): name for name in options}
        if group in ("dtype", "device"):
            names |= {
                alias: name for name, path in options.items() for alias in _read(path).get("aliases", ())
            }
        if found := names.get(typed.lower().removeprefix("torch.")):
            return found
        raise unknown(group, typed, options if group == "op" else names)


_read = functools.cache(read_yaml)


def _yaml_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    try:
        paths = sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}") from None
    for path in paths:
        if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith("."):
            if path.stem in files:
                raise UsageError(f"{files[path.stem]} and {path.name} have one name; keep one of them")
            files[path.stem] = path
    return files


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise UsageError(f"--config-dir {folder} is not a folder")
    for name in ("ops", "runner"):
        for module in (folder / f"{name}.py", *(folder / name).glob("*.py")):
            if module.exists() and folder != _PACKAGE.parent:
                raise UsageError(
                    f"{module}: a module named '{name}' would clash with opsweep's own; rename it"
                )
