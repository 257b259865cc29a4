"""Records the work that each impl was given, and the files that the code and the inputs came from."""

import contextlib
import inspect
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.core.case import Case, Impl
from runner.core.outcome import SOURCES, Mark
from runner.system import digests
from runner.system.cache import cache_folder
from runner.worker import inputs
from runner.worker.arguments import is_dense
from runner.worker.impls.lookup import find
from runner.worker.impls.sources import builds
from runner.worker.measurement import Measurement, Observer, Trial

# Files beside a module that it may compile.
_NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".cl", ".ptx")
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Runs record these by their versions.
_VERSIONED = ("runner", "torch", "numpy", "numba", "triton")


class Sources:
    """The digest of each file, as it was when this process first saw it in use."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._seen: set[str] = set()

    def add(self, path: str) -> str:
        if path not in self.digests:
            self.digests[path] = digests.of_file(path)
        return self.digests[path]

    def add_modules(self, case: Case) -> None:
        """Those that are not installed, and those of the packages that the op names."""
        named = {path.partition(".")[0] for impl in case.impls for path in impl.paths}
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            file, package = getattr(sys.modules[name], "__dict__", {}).get("__file__"), name.partition(".")[0]
            if not isinstance(file, str) or not os.path.isabs(file) or package in _VERSIONED:
                continue
            if package in named or not (_is_installed(file) or _is_generated(package, file)):
                self.add(file)
                if (folder := Path(file).parent).as_posix() not in self._seen:
                    self._seen.add(folder.as_posix())
                    for other in (*folder.glob("*"), *folder.glob("*src/*")):
                        if other.suffix in _NATIVE:
                            self.add(str(other))


class Provenance(Observer):
    @contextlib.contextmanager
    def around_case(self, m: Measurement) -> Iterator[None]:
        self._sources: Sources = m.worker.keep(f"{__name__}.Sources")
        self._reported = len(self._sources.digests)
        self._built: list[str] = []  # each build reads these anew
        try:
            sources = {impl.name: impl.call.source for impl in m.case.impls if impl.call.source}
            self._built = [str(file) for source in sources.values() for file in builds.files_of(source)]
            for path in (*_files_of(m.case), *self._built):
                self._sources.add(path)
            yield
        finally:
            self._report(m)

    def on_right_result(self, m: Measurement, trial: Trial, result: Any) -> None:
        if trial.timed.work:
            return
        case, call = m.case, trial.impl.call
        declared = self._declared(case.inputs) if isinstance(case.inputs, list) else None
        kwargs = {} if case.problem else m.op_case.fill(call.kwargs)  # a candidate's name its file
        work = _form([declared, m.arguments.values, kwargs, case.backward], case.secrets)
        trial.timed.work = digests.of_text(repr(work))
        if file := _file_of(trial.impl, case):
            trial.timed.code = self._sources.add(file)
        if case.budget:  # whose tries are stored long before the case ends
            self._report(m)

    def _report(self, m: Measurement) -> None:
        self._sources.add_modules(m.case)
        edited = {path: digests.of_file(path) for path in self._built}.items() - self._sources.digests.items()
        for pair in (*list(self._sources.digests.items())[self._reported :], *edited):
            m.worker.send(Mark(None, SOURCES, json.dumps(pair)))
        self._reported = len(self._sources.digests)

    def _declared(self, entry: Any) -> Any:
        """An input file counts by what it holds, wherever it lies."""
        if isinstance(entry, list):
            return list(map(self._declared, entry))
        content = {"file": self._sources.add(str(entry["file"]))} if "file" in entry else {}
        return {key: value for key, value in (entry | content).items() if key != "fixed"}


def _form(value: Any, secrets: tuple[str, ...]) -> Any:
    """All but the values of tensors, which depend on the seed and on torch's version."""
    if isinstance(value, torch.nn.Module):
        return _form(list(value.parameters()), secrets)
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.strides
    if isinstance(value, torch.Tensor):
        size = value.ndim if value.is_nested else tuple(value.shape)
        return str(value.dtype), size, value.stride() if is_dense(value) else str(value.layout)
    if isinstance(value, dict):
        return sorted((str(key), _form(inner, secrets)) for key, inner in value.items())
    if isinstance(value, list | tuple):
        return [_form(inner, secrets) for inner in value]
    is_plain = isinstance(value, int | float | complex | str | torch.dtype | None)
    return value if is_plain and not (isinstance(value, str) and value in secrets) else type(value).__name__


def _files_of(case: Case) -> list[str]:
    files = [entry["file"] for entry in inputs.entries(case.inputs) if "file" in entry]
    if case.problem:
        problem = Path(case.problem)
        files += [*problem.glob("definition.json"), *problem.glob("workload.jsonl")] or [problem]
        files += filter(None, (impl.call.kwargs.get("file") for impl in case.impls))
    return list(map(str, files))


def _file_of(impl: Impl, case: Case) -> str | None:
    if case.problem:
        return impl.call.kwargs.get("file")
    if impl.call.source:
        return impl.call.source.path
    function = find(impl.call.function)
    module = sys.modules.get(getattr(inspect.unwrap(function), "__module__", None) or "")
    file = getattr(module, "__file__", None)
    return file if file and not _is_installed(file) else None


def _is_installed(file: str) -> bool:
    return file.startswith(INSTALLED) or "-packages/" in file


def _is_generated(package: str, file: str) -> bool:
    """Such a file may be gone, or be built anew, by the time that a run is resumed."""
    return package.startswith("_") or not file.endswith(".py") or file.startswith(str(cache_folder()))
