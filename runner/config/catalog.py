"""The YAML files of every config group: the user's folders first, then the built-in one."""

from collections.abc import Sequence
from pathlib import Path

from runner.config.files import Document, read_yaml
from runner.config.schema import SCHEMAS, Config, check_keys, whole_number
from runner.core.errors import UsageError, unknown

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has conf/ inside the package, and a checkout has it alongside.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("op", "shape", "dtype", "device", "timing", "sweep")
# The key under which an op or a shape remembers its file, for error messages.
FILE = "_file_"


class Catalog:
    def __init__(self, folders: Sequence[str | Path] = (), problems: dict[str, Config] | None = None) -> None:
        """`problems` are ops that have no file, by name."""
        self.problems = problems or {}
        self.folders = tuple(Path(folder).expanduser().resolve() for folder in folders)
        for folder in self.folders:
            _check_folder(folder)
        self._groups: dict[str, dict[str, Path]] = {}
        self._documents: dict[Path, Document] = {}

    def options(self, group: str) -> dict[str, Path]:
        """The files of a group by name. A user's file hides a built-in one."""
        if group not in self._groups:
            found: dict[str, Path] = {}
            for folder in (BUILT_IN, *reversed(self.folders)):
                found |= _yaml_files(folder / group)
            for name, op in self.problems.items():
                if group == "op":
                    found[name] = Path(op["problem"])
                    self._documents[found[name]] = Document(op, None)
                found = {} if group == f"shape/{name}" else found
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

    def document(self, path: Path) -> Document:
        if path not in self._documents:
            self._documents[path] = read_yaml(path)
        return self._documents[path]

    def read(self, group: str, typed: str) -> Config:
        """An option as a job holds it: with its name, and an op or a shape with its file."""
        name = self.resolve(group, typed)
        path = self.options(group)[name]
        content = dict(self.document(path).content)
        if group in SCHEMAS:
            check_keys(content.keys() - {"defaults"}, SCHEMAS[group].__annotations__, str(path))
            return {key: whole_number(value) for key, value in content.items()} | {"name": name}
        if group == "op":
            return {"name": name} | _with_its_problem(content, path) | {FILE: str(path)}
        return content | {FILE: str(path)} if group.startswith("shape/") else content

    def resolve(self, group: str, typed: str) -> str:
        """The option that `typed` means: its name, in any letter case, or one of its `aliases`."""
        options = self.options(group)
        if typed in options:
            return typed
        names = {name.lower(): name for name in options}
        if group in ("dtype", "device"):
            for name, path in options.items():
                names |= dict.fromkeys(self.document(path).content.get("aliases", ()), name)
        if found := names.get(typed.lower().removeprefix("torch.")):
            return found
        raise unknown(group, typed, options if group == "op" else names)


def _with_its_problem(op: Config, path: Path) -> Config:
    if not op.get("problem"):
        return op
    from runner.config import problems  # it is slow to import

    try:
        return problems.expanded(op, path.parent.parent)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") if path.suffix in (".yaml", ".yml") else error from None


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
    for module in (folder / "runner.py", *(folder / "runner").glob("*.py")):
        if module.exists() and folder != _PACKAGE.parent:
            raise UsageError(f"{module}: a module named 'runner' would clash with opsweep's own; rename it")
