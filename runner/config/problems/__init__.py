"""Ops that are other people's problem files. They become ordinary ops as they are read."""

import glob
from collections import Counter
from pathlib import Path

from runner.config.problems import kernelbench, sol_execbench
from runner.config.schema import Config, as_list
from runner.core.case import PROBLEM_BASELINE as BASELINE
from runner.core.errors import UsageError

COMPILED = "compiled"


def expanded(op: Config, folder: Path) -> Config:
    """Paths are relative to `folder`. The op's own keys win, and an impl's join those of its candidate."""
    op = dict(op)
    problem = folder / Path(str(op.pop("problem"))).expanduser()
    problem = problem.parent if problem.name == sol_execbench.DEFINITION else problem
    if not problem.exists():
        raise UsageError(f"there is no problem at {problem}")
    kind = sol_execbench if problem.is_dir() else kernelbench
    made: Config = kind.op(problem)
    impls = {BASELINE: made.pop("impl")}
    impls[COMPILED] = impls[BASELINE] | {"compile": True, "default": False}
    for name, path in _named(_files(as_list(op.pop("candidates", None) or []), folder)).items():
        impls[name] = kind.candidate(path)
    if not isinstance(own := op.pop("impls", None) or {}, dict):
        raise UsageError(f"impls must be a mapping, not {own!r}")
    for name, keys in own.items():
        impls[name] = impls.get(name, {}) | keys if isinstance(keys, dict) else keys
    return made | op | {"problem": str(problem.resolve()), "impls": impls}


def _files(patterns: list[object], folder: Path) -> list[Path]:
    found: list[Path] = []
    for pattern in (Path(str(one)).expanduser() for one in patterns):
        matches = (
            [pattern] if (folder / pattern).exists() else sorted(glob.glob(str(pattern), root_dir=folder))
        )
        if not (files := [folder / match for match in matches if (folder / match).is_file()]):
            raise UsageError(f"there is no candidate file {folder / pattern}")
        found += files
    return list(dict.fromkeys(path.absolute() for path in found))


def _named(files: list[Path]) -> dict[str, Path]:
    """By their stems, with as many of their folders as tell them apart."""
    depths = dict.fromkeys(files, 1)

    def name(path: Path) -> str:
        parts = (path if depths[path] > len(path.parts) else path.with_suffix("")).parts
        return "/".join(parts[-depths[path] :])

    while (uses := Counter([BASELINE, COMPILED, *map(name, files)])).total() > len(uses):
        for path in [path for path in files if uses[name(path)] > 1]:
            depths[path] += 1
    return {name(path): path for path in files}
