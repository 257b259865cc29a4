"""Makes a worker import a repository's modules from one tree of it, however they are installed."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any


class FromTree:
    """An editable install may have a finder of its own, so each finder's answer is what is redirected."""

    def __init__(self, checkout: str, tree: str, shared: list[str]) -> None:
        """The folders that are `shared` stay in the checkout."""
        self._checkout, self._tree, self._shared = Path(checkout), Path(tree), list(map(Path, shared))

    def install(self) -> None:
        """The tree comes before a copy of its packages that pip has made."""
        first = [str(folder) for folder in (self._tree / "src", self._tree) if folder.is_dir()]
        sys.path[:] = [*first, *(self._moved(entry) or entry for entry in sys.path)]
        sys.meta_path.insert(0, self)
        sys.dont_write_bytecode = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] == "runner":  # both sides are measured by today's
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        places = list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        if not (moved := list(filter(None, map(self._moved, places)))):
            return spec
        wanted = name.rpartition(".")[2]
        if found := importlib.machinery.PathFinder.find_spec(name, list(map(os.path.dirname, moved))):
            return found
        if Path(moved[0]).name != wanted and (file := Path(moved[0]) / "__init__.py").is_file():
            return importlib.util.spec_from_file_location(name, file)  # its folder has another name
        raise ModuleNotFoundError(f"the revision has no module {name}", name=name)

    def _moved(self, place: str) -> str | None:
        path = Path(place).resolve()
        stays = self._tree == self._checkout or "-packages" in place or path.is_relative_to(self._tree)
        stays = stays or any(
            map(path.is_relative_to, (*self._shared, Path(sys.base_prefix).resolve() / "lib"))
        )
        if stays or not os.path.isabs(place) or not path.is_relative_to(self._checkout):
            return None
        return str(self._tree / path.relative_to(self._checkout))
