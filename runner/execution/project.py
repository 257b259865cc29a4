"""Where a run's own code is: its config folders, its working folder, and any `ops` of its own."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_BUNDLED = Path(__file__).resolve().parents[2]  # the folder that holds opsweep's two packages


@dataclass(frozen=True)
class Project:
    config_dirs: tuple[str, ...] = ()
    own_ops: str | None = None  # the folder whose `ops` is imported in place of opsweep's
    folder: str | None = None  # a worker's working folder, if it is not this process's
    # A repository's checkout, the tree from which its modules are imported, and the folders that are exempt.
    trees: tuple[str, str, tuple[str, ...]] | None = None

    @classmethod
    def here(cls, config_dirs: Iterable[Path] = ()) -> "Project":
        folders = tuple(config_dirs)
        holders = [one for one in folders if (one / "ops.py").is_file() or any((one / "ops").glob("**/*.py"))]
        if (spec := importlib.machinery.PathFinder.find_spec("ops")) and spec.origin:
            holders.append(Path(spec.origin).resolve().parents[bool(spec.submodule_search_locations)])
        own = next((str(one) for one in holders if one != _BUNDLED), None)
        return cls(tuple(map(str, folders)), own)

    @classmethod
    def of_run(cls, record: dict[str, Any]) -> "Project":
        folder = record["folder"] if os.path.isdir(record["folder"]) else None
        return cls(tuple(record["config_dirs"]), record["own_ops"], folder)

    def search_path(self) -> list[str]:
        """A worker finds modules where this process does, and then in the project's folders."""
        return list(map(os.path.abspath, [*sys.path, *filter(None, [self.folder]), *self.config_dirs]))

    def has_module(self, path: str) -> bool:
        """Whether the first name of a dotted path is a module. Nothing is imported."""
        name = path.partition(".")[0]
        trees = [self.trees[1], f"{self.trees[1]}/src"] if self.trees else []
        in_folders = importlib.machinery.PathFinder.find_spec(name, [*self.search_path(), *trees])
        return bool(in_folders or name in sys.modules or importlib.util.find_spec(name))
