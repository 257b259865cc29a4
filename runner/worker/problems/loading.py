"""Runs a problem's or a candidate's file as a module, so that it leaves nothing behind for the next."""

import ast
import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock

from runner.core import problem_source
from runner.system.cache import cache_folder
from runner.worker import side_effects

_COMPILER_ERROR = re.compile(r"^.*\b(?:error|fatal)\b ?:.*$", re.MULTILINE | re.IGNORECASE)


def once(build: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a failure too, since a build that fails may have taken a minute."""

    @functools.lru_cache(maxsize=256)
    def outcome(*args: Any) -> Any:
        try:
            return build(*args)
        except Exception as error:
            lines = _COMPILER_ERROR.findall(str(error)) if "building extension" in str(error) else ()
            return (
                RuntimeError(f"it does not build: {' '.join(lines)}").with_traceback(error.__traceback__)
                if lines
                else error
            )

    def built(*args: Any) -> Any:
        if isinstance(result := outcome(*args), Exception):
            raise result
        return result

    return built


def folder_for(*content: object) -> Path:
    return cache_folder() / "candidates" / hashlib.sha256(repr(content).encode()).hexdigest()[:20]


def module_of(path: Path, sizes: dict[str, Any] | None = None) -> ModuleType:
    """`sizes` replace the file's own."""
    return side_effects.repeat(_module(path, path.read_bytes(), repr(sizes or {})))


def write(path: Path, text: str) -> Path:
    """An unchanged file keeps its time, so that nothing is built again."""
    if not path.exists() or path.read_bytes() != text.encode():
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(f".{path.name}.{os.getpid()}")).write_bytes(text.encode())
        draft.replace(path)
    return path


@contextlib.contextmanager
def apart(folder: Path, builds: Path) -> Iterator[None]:
    """Modules in `folder` can be imported. They are then forgotten, since others may share their names."""
    environment, search_path, loaded = dict(os.environ), list(sys.path), set(sys.modules)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(builds)
    os.environ["PATH"] = os.pathsep.join(
        [environment.get("PATH", ""), str(Path(sys.executable).parent)]
    )  # ninja
    sys.path.append(str(folder))
    try:
        with _building_in(builds):
            yield
    finally:
        sys.path[:] = search_path
        os.environ.clear()
        os.environ.update(environment)
        for name in sys.modules.keys() - loaded if str(folder) not in search_path else ():
            file, top = vars(sys.modules[name]).get("__file__") or "", str(folder / name.partition(".")[0])
            if file.startswith((f"{top}.", f"{top}/")):
                del sys.modules[name]


@contextlib.contextmanager
def _building_in(builds: Path) -> Iterator[None]:
    """torch waits for ever on the lock file of a build that was killed. The system's locks die with it."""
    with filelock.FileLock(cache_folder() / "candidates" / f"{builds.name[:2]}.lock"):
        for stale in builds.glob("**/lock"):
            stale.unlink()
        yield


@once
def _module(path: Path, source: bytes, sizes: str) -> ModuleType:
    tree = problem_source.with_sizes(ast.parse(source, str(path)), ast.literal_eval(sizes))
    builds = folder_for(str(path), source)
    module = ModuleType(f"candidate_{folder_for(builds, sizes).name}")
    module.__file__, sys.modules[module.__name__] = str(path), module

    def run() -> ModuleType:
        with apart(path.parent, builds):
            exec(compile(tree, str(path), "exec"), vars(module))
        return module

    return side_effects.loaded(run)
