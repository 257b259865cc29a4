"""Reads an op's config into variants, each with its impls fully described."""

import dataclasses
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config import inputs
from runner.config.catalog import FILE, Catalog
from runner.config.schema import as_list, count
from runner.config.shapes import MOST_CASES
from runner.errors import UsageError, unknown
from runner.spec import Call, Impl, Needs

_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
_NUMBER = (int, float)
# The types that each key takes. Text is a dotted path, but for the keys in `_NAMES`.
_IMPL_KEYS: dict[str, tuple[type, ...]] = {
    "call": (str,),
    "setup": (str,),
    "kwargs": (dict,),
    "params": (dict,),
    "compile": (bool, dict),
    "reference": (str,),
    "rtol": _NUMBER,
    "atol": _NUMBER,
    "check": (str,),
    "bytes": (str, *_NUMBER),
    "flops": (str, *_NUMBER),
    "metrics": (str,),
    "needs": (dict,),
    "skip": (str,),
    "default": (bool,),
    "yardstick": (bool,),
    "inplace": (list, int),
    "description": (str,),
}
_VARIANT_KEYS = _IMPL_KEYS | {
    "inputs": (list, str),
    "impls": (dict,),
    "backward": (bool,),
    "baseline": (str,),
}
_OP_KEYS = _VARIANT_KEYS | {
    "name": (str,),
    "dtypes": (list, str),
    "fields": (dict,),
    "variants": (dict,),
    "matrix": (list,),
}
_NAMES = ("description", "baseline", "name", "dtypes")
_WORDS = {
    str: "text",
    dict: "a mapping",
    list: "a list",
    bool: "true or false",
    int: "a number",
    float: "a number",
}
# An inner level that has a key on the left drops the outer level's keys on the right.
_REPLACES = {"call": ["setup"], "setup": ["call"], "rtol": ["check"], "atol": ["check"]}


@dataclass(frozen=True)
class Variant:
    name: str
    inputs: Any
    backward: bool
    baseline: str
    default: bool
    impls: tuple[Impl, ...]
    by_default: frozenset[str]  # the impls that run without being named


@dataclass(frozen=True)
class Op:
    name: str
    file: str
    description: str
    dtypes: tuple[str, ...]
    fields: dict[str, Any] | None  # every shape field with its default, if the op declares them
    variants: tuple[Variant, ...]
    matrix: tuple[str, ...]  # the two shape fields over which its rows are shown, if any


def parse(config: dict[str, Any], catalog: Catalog) -> Op:
    config = dict(config)
    file = config.pop(FILE)
    try:
        top = _level(config, _OP_KEYS, "", catalog)
        variants = tuple(
            _variant(name, top, level, Path(file), catalog)
            for name, level in (top.get("variants") or {"default": {}}).items()
        )
        names = {impl.name for variant in variants for impl in variant.impls}
        if top.get("baseline", next(iter(names))) not in names:
            raise unknown("baseline", top["baseline"], sorted(names))
        dtypes = tuple(catalog.resolve("dtype", str(name)) for name in as_list(top.get("dtypes") or "float"))
        matrix = tuple(map(str, top.get("matrix", ())))
        if "matrix" in top and not len(matrix) == len(set(matrix)) == 2:
            raise UsageError("matrix must name two shape fields: one for its rows and one for its columns")
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    return Op(top["name"], file, top.get("description", ""), dtypes, top.get("fields"), variants, matrix)


def _variant(name: str, top: dict[str, Any], config: Any, file: Path, catalog: Catalog) -> Variant:
    where = f"variants.{name}." if top.get("variants") else ""
    own = _level(config, _VARIANT_KEYS, where, catalog)
    level = _within(top, own)
    if "inputs" not in level or not level.get("impls"):
        raise UsageError(f"`{where}{'impls' if 'inputs' in level else 'inputs'}` is missing")
    if isinstance(arguments := level["inputs"], list):
        arguments = inputs.parse(arguments, f"{where * ('inputs' in own)}inputs", file, catalog)
        if level.get("backward") and not any(
            entry.get("requires_grad") for entry in inputs.tensors(arguments)
        ):
            raise UsageError(f"`{where}backward` needs an input with `requires_grad: true`")

    levels, by_default = {}, set()
    for impl, entry in level["impls"].items():
        at = f"{where * ('impls' in own)}impls.{impl}"
        inner = _level({"call": entry} if isinstance(entry, str) else entry, _IMPL_KEYS, f"{at}.", catalog)
        levels[impl] = _within(level, inner)
        # A reference takes the kwargs of the level that shares it, not those that tune one impl.
        levels[impl]["reference_kwargs"] = (levels[impl] if "reference" in inner else level).get("kwargs", {})
        if "call" not in levels[impl] and "setup" not in levels[impl]:
            raise UsageError(f"{at} needs `call` or `setup`")
        for position in levels[impl].get("inplace", ()):
            if isinstance(arguments, list) and position >= len(arguments):
                raise UsageError(f"{at}: `inplace` counts from 0, and there is no argument {position}")
        if inner.get("default", True):
            by_default.add(impl)
    if own.get("baseline", next(iter(levels))) not in levels:
        raise unknown("baseline", own["baseline"], levels, where.rstrip("."))
    baseline = level["baseline"] if level.get("baseline") in levels else next(iter(levels))

    in_float64 = dataclasses.replace(_calls(levels[baseline])[0], compile=None, in_float64=True)
    impls = tuple(impl for name, merged in levels.items() for impl in _impls(name, merged, in_float64))
    backward, default = level.get("backward", False), own.get("default", True)
    return Variant(name, arguments, backward, baseline, default, impls, frozenset(by_default))


def _impls(name: str, level: dict[str, Any], fallback: Call) -> list[Impl]:
    reference = Call(level["reference"], level["reference_kwargs"]) if "reference" in level else fallback
    keys = "rtol", "atol", "check", "bytes", "flops", "metrics", "skip"
    optional: dict[str, Any] = {key: level.get(key) for key in keys}
    optional["yardstick"] = level.get("yardstick", False)
    needs, inplace = Needs(**level.get("needs", {})), tuple(level.get("inplace", ()))
    return [Impl(name, call, reference, needs, inplace, **optional) for call in _calls(level)]


def _calls(level: dict[str, Any]) -> list[Call]:
    """One for each combination of `params`."""
    grid = {name: as_list(values) for name, values in level.get("params", {}).items()}
    if not 0 < math.prod(map(len, grid.values())) <= MOST_CASES:
        raise UsageError(f"`params` must give from 1 to {MOST_CASES:,} combinations")
    wish = level.get("compile", False)
    options = wish if isinstance(wish, dict) else {} if wish else None
    path, kwargs = level.get("setup") or level["call"], level.get("kwargs", {})
    return [
        Call(path, kwargs, dict(zip(grid, values, strict=True)), "setup" in level, options)
        for values in itertools.product(*grid.values())
    ]


def _within(outer: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    dropped = {key for own in inner for key in _REPLACES.get(own, ())}
    merged = {key: value for key, value in outer.items() if key not in dropped} | inner
    merged["needs"] = outer.get("needs", {}) | inner.get("needs", {})
    return merged


def _level(config: Any, keys: dict[str, tuple[type, ...]], where: str, catalog: Catalog) -> dict[str, Any]:
    """Checks the keys of an op, a variant or an impl."""
    if not isinstance(config := {} if config is None else config, dict):
        raise UsageError(f"{where.rstrip('.')} must be a mapping, not {config!r}")
    level = {}
    for key, value in config.items():
        if key not in keys:
            if key in _OP_KEYS:
                raise UsageError(f"{where}{key}: this key belongs further out")
            raise unknown("key", key, keys, where.rstrip("."))
        if value is None:
            continue
        if type(value) not in keys[key]:
            wanted = " or ".join(dict.fromkeys(_WORDS[kind] for kind in keys[key]))
            raise UsageError(f"{where}{key} must be {wanted}, not {value!r}")
        if isinstance(value, str) and key not in _NAMES and not _PATH.fullmatch(value):
            raise UsageError(f"{where}{key} must be a dotted path like my_module.function, not '{value}'")
        if type(value) in _NUMBER and not value >= 0:
            raise UsageError(f"{where}{key} must not be negative")
        level[key] = value
    if "call" in level and "setup" in level:
        raise UsageError(f"{where}setup stands in place of `call`; give one of them")
    if "inplace" in level:
        level["inplace"] = [count(n, f"{where}inplace: a position") for n in as_list(level["inplace"])]
    if "needs" in level:
        level["needs"] = _needs(level["needs"], f"{where}needs", catalog)
    return level


def _needs(config: dict[str, Any], where: str, catalog: Catalog) -> dict[str, Any]:
    needs: dict[str, Any] = {}
    for key, value in config.items():
        names = [str(name) for name in as_list(value)]
        if key in ("devices", "dtypes"):
            needs[key] = tuple(catalog.resolve(key.removesuffix("s"), name) for name in names)
        elif key in ("packages", "install"):
            needs[key] = tuple(names) if key == "packages" else str(value)
        else:
            raise unknown("key", key, ("devices", "dtypes", "packages", "install"), where)
    return needs
