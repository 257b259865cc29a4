"""Reads an op's config into variants, each with its impls fully described."""

import dataclasses
from collections.abc import Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config import inputs, op_schema, sources
from runner.config.catalog import FILE, Catalog
from runner.config.schema import Config, validated
from runner.core.case import AUTO, Call, Impl, Needs
from runner.core.errors import UsageError, unknown
from runner.core.space import Space

# The keys that an `Impl` takes as they are.
_PLAIN = (
    "inplace",
    "rtol",
    "atol",
    "check",
    "bytes",
    "flops",
    "metrics",
    "skip",
    "yardstick",
    "probes",
    "random",
    "formats",
)
# An inner level that has a key on the left drops the outer level's keys on the right.
_REPLACES = dict.fromkeys(op_schema.CODE_KEYS, op_schema.CODE_KEYS) | dict.fromkeys(
    ("rtol", "atol"), ("check",)
)


@dataclass(frozen=True)
class Variant:
    name: str
    inputs: Any
    backward: Any
    fixed: tuple[int, ...]
    baseline: str
    default: bool
    impls: tuple[Impl, ...]  # one for each name, whatever its `params`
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
    problem: str | None
    shapes: Config  # what stands for its default shape file, if it has none
    step: Config | None  # the model's step that its cases are part of
    switches: Config


def parse(config: Config, catalog: Catalog) -> Op:
    config = dict(config)
    file = config.pop(FILE)
    try:
        top = validated(op_schema.OP, config, context=catalog)
        variants = tuple(
            _variant(name, top, level, Path(file), catalog)
            for name, level in (top.get("variants") or {"default": {}}).items()
        )
        names = {impl.name for variant in variants for impl in variant.impls}
        if top.get("baseline", next(iter(names))) not in names:
            raise unknown("baseline", top["baseline"], sorted(names))
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    dtypes, matrix = top.get("dtypes") or ("float",), tuple(top.get("matrix", ()))
    return Op(
        top["name"],
        file,
        top.get("description", ""),
        dtypes,
        top.get("fields"),
        variants,
        matrix,
        top.get("problem"),
        top.get("shapes", {}),
        top.get("step"),
        top.get("switches", {}),
    )


def _variant(name: str, top: Config, own: Config, file: Path, catalog: Catalog) -> Variant:
    where = f"variants.{name}." if top.get("variants") else ""
    level = _within(top, own)
    if "inputs" not in level or not level.get("impls"):
        raise UsageError(f"`{where}{'impls' if 'inputs' in level else 'inputs'}` is missing")
    if isinstance(arguments := level["inputs"], list):
        arguments = inputs.parse(arguments, f"{where * ('inputs' in own)}inputs", file, catalog)
        has_gradient = any(entry.get("requires_grad") for entry in inputs.tensors(arguments))
        if level.get("backward") and not (has_gradient or inputs.argument_fields(arguments)):
            raise UsageError(f"`{where}backward` needs an input with `requires_grad: true`")
    level["keywords"] = inputs.keywords(arguments, f"{where}inputs")

    levels = {impl: _within(level, inner) for impl, inner in level["impls"].items()}
    calls = {}
    for impl, merged in levels.items():
        at, inner = f"{where * ('impls' in own)}impls.{impl}", level["impls"][impl]
        if merged.keys().isdisjoint(op_schema.CODE_KEYS):
            raise UsageError(f"{at} needs `call` or `setup`, or a `source`")
        for key in inner.keys() & op_schema.SourceKeys.__annotations__ if "source" not in merged else ():
            raise UsageError(f"{at}: `{key}` goes with `source`")
        if inner.get("where") and not merged.get("params"):
            raise UsageError(f"{at}: `where` constrains `params`, and there are none")
        calls[impl] = _call(merged, at, file, catalog)
        for key in (
            ("inplace", "fixed") if isinstance(arguments, Sized) and not isinstance(arguments, str) else ()
        ):
            for position in merged.get(key, ()):
                if position >= len(arguments):
                    raise UsageError(f"{at}: `{key}` counts from 0, and there is no argument {position}")
    if own.get("baseline", next(iter(levels))) not in levels:
        raise unknown("baseline", own["baseline"], levels, where.rstrip("."))
    baseline = level["baseline"] if level.get("baseline") in levels else next(iter(levels))

    # A reference takes the kwargs of the level that names it, not those that tune one impl.
    in_float64 = level.get("float64", not calls[baseline].source)  # which has its types written in it
    shared = _reference(level) or dataclasses.replace(
        calls[baseline],
        compile=None,
        is_baseline=True,
        in_float64=bool(in_float64),
        may_fall_back=in_float64 == AUTO,
    )
    impls: list[Impl] = []
    for impl, merged in levels.items():
        reference = ("reference" in level["impls"][impl] and _reference(merged)) or shared
        keys = {key: merged[key] for key in _PLAIN if key in merged}
        space = Space(merged["params"], merged.get("where", ())) if merged.get("params") else Space()
        source = calls[impl].source
        devices = {"devices": ("cuda" if source.is_cuda else "cpu",)} if source else {}
        impls.append(
            Impl(impl, calls[impl], reference, Needs(**devices | merged["needs"]), space=space, **keys)
        )
    by_default = frozenset(impl for impl, inner in level["impls"].items() if inner.get("default", True))
    backward, default = level.get("backward", False), own.get("default", True)
    return Variant(
        name, arguments, backward, level.get("fixed", ()), baseline, default, tuple(impls), by_default
    )


def _reference(level: Config) -> Call | None:
    return (
        Call(level["reference"], level.get("kwargs", {}), **_passing(level)) if "reference" in level else None
    )


def _passing(level: Config) -> Config:
    return {
        "keywords": level["keywords"],
        "scratch": level.get("scratch", ()),
        "autocast": level.get("autocast"),
    }


def _call(level: Config, at: str, file: Path, catalog: Catalog) -> Call:
    """With the first value of each of `params`."""
    first = {name: values[0] for name, values in level.get("params", {}).items()}
    source = sources.parse(level, at, file, catalog) if "source" in level else None
    function = sources.LOADER if source else level["setup" if "setup" in level else "call"]
    return Call(
        function,
        level.get("kwargs", {}),
        first,
        "setup" in level,
        level.get("compile"),
        source=source,
        **_passing(level),
    )


def _within(outer: Config, inner: Config) -> Config:
    dropped = {key for own in inner for key in _REPLACES.get(own, ())}
    merged = {key: value for key, value in outer.items() if key not in dropped} | inner
    merged["needs"] = outer.get("needs", {}) | inner.get("needs", {})
    return merged
