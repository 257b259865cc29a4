"""`check`: judges candidate files against a problem file, with no YAML."""

import itertools
import re
from pathlib import Path

from runner.config.catalog import Catalog
from runner.core.errors import UsageError


def as_sweep(words: list[str], config_dirs: list[str]) -> tuple[list[str], Catalog]:
    """The overrides and the catalog of an op that names them."""
    files = [word for word in words if Path(word).exists() or ("=" not in word and not word.startswith("~"))]
    overrides = list(itertools.filterfalse(files.__contains__, words))
    if not files or not (files[1:] or any(word.startswith("impl=") for word in overrides)):
        raise UsageError(
            "check takes a problem and at least one candidate: check PROBLEM CANDIDATE... [KEY=VALUE]"
        )
    for word in overrides:
        if word.startswith(("op=", "sweep=")):
            raise UsageError(f"check measures the problem that it is given, so leave out {word}")
    problem, *candidates = (Path(file).expanduser().absolute() for file in files)
    folder = problem.parent if problem.name == "definition.json" else problem
    name = re.sub(r"[^\w-]+", "_", folder.resolve().name.removesuffix(".py"))
    op = {"problem": str(problem), "candidates": list(map(str, candidates))}
    return [f"op={name}", *overrides], Catalog(config_dirs, {name: op})
