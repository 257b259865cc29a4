"""From an impl's `params` to rows: one for each config that `where` allows, or a search among them."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from runner.config.ops import Op, Variant
from runner.config.schema import Config, seconds, whole_number
from runner.config.shapes import MOST_CASES, Shape
from runner.core import expressions
from runner.core.case import Budget, Impl
from runner.core.errors import UsageError, suggest
from runner.core.rows import as_json

DEFAULT_TRIES = 100


def budget(given: object) -> Budget:
    if time := seconds(str(given)):
        return Budget(seconds=time)
    try:
        tries = whole_number(float(str(given)))
    except ValueError:
        tries = math.nan
    if type(tries) is not int or tries < 1:
        raise UsageError(f"budget must be a number of tries, or a time such as 90s or 2m, not '{given}'")
    return Budget(tries)


def chosen(variant: Variant, named: Sequence[str] | None, is_tuning: bool) -> tuple[Impl, ...]:
    """A search is held beside the impls that run by default. A variant with nothing to tune is left out."""
    if not is_tuning:
        return tuple(impl for impl in variant.impls if impl.name in (named or variant.by_default))
    tunable = {impl.name for impl in variant.impls if impl.space.params}
    tuned = tunable.intersection(named) if named else tunable & variant.by_default or tunable
    return tuple(
        dataclasses.replace(impl, is_tuned=impl.name in tuned)
        for impl in variant.impls
        if tuned and impl.name in {*tuned, *variant.by_default, *(named or ())}
    )


def require_one_to_tune(variants: Sequence[tuple[Variant, Config]]) -> None:
    """Each comes with its job."""
    if not any(chosen(variant, job["impl"], is_tuning=True) for variant, job in variants):
        tunable = dict.fromkeys(impl.name for one, _ in variants for impl in one.impls if impl.space.params)
        hint = f"; these have: {', '.join(tunable)}" if tunable else ""
        raise UsageError(f"there is nothing to tune: no impl that was chosen has `params`{hint}")


def fields_of(impl: Impl) -> set[str]:
    """The shape fields that its expressions name."""
    named = set(impl.space.fields)
    if source := impl.call.source:
        named.update(*map(expressions.names_in, source.expressions))
        named = {name for name in named if not (name.startswith("in") and name[2:].isdecimal())}
        named -= impl.call.kwargs.keys() - impl.space.fields
    return named.difference(impl.space.params)


class Configs:
    """The impls of a variant's cases. Shapes that `where` cannot tell apart share one tuple."""

    def __init__(self, impls: tuple[Impl, ...], variant: Variant, op: Op) -> None:
        self._impls, self._file = impls, op.file
        self._baseline = next(impl for impl in variant.impls if impl.name == variant.baseline)
        self._fields = [(impl, fields) for impl in impls if (fields := fields_of(impl))]
        spaces = [impl.space for impl in (*impls, self._baseline)]
        self._depends_on_shape = any(space.fields or any(map(callable, space.where)) for space in spaces)
        self._made: dict[str, tuple[Impl, ...]] = {}

    def at(self, shape: Shape) -> tuple[Impl, ...]:
        for impl, fields in self._fields:
            for name in sorted(fields - shape.keys()):
                hint = suggest(name, [*impl.space.params, *shape])
                raise UsageError(f"{self._file}: {impl.name}: '{name}' is no param and no shape field{hint}")
        if (key := as_json(shape) if self._depends_on_shape else "") not in self._made:
            try:
                self._made[key] = self._expanded(shape)
            except UsageError as error:
                raise UsageError(f"{self._file}: {error}") from None
        return self._made[key]

    def _expanded(self, shape: Shape) -> tuple[Impl, ...]:
        """An impl that has no config for this shape gets none of its params."""
        stand_in = self._baseline.reference
        if stand_in.is_baseline and (first := _configs(self._baseline, shape, 1)):
            stand_in = dataclasses.replace(stand_in, params=first[0])
        is_tuning, found = any(impl.is_tuned for impl in self._impls), []
        for impl in self._impls:
            if impl.reference is self._baseline.reference:
                impl = dataclasses.replace(impl, reference=stand_in)
            is_too_many = not is_tuning and not impl.space.where and impl.space.size > MOST_CASES
            configs = [] if is_too_many else _configs(impl, shape, 1 if is_tuning else MOST_CASES + 1)
            if is_too_many or len(configs) > MOST_CASES:
                raise UsageError(
                    f"{impl.name}: `params` must give from 1 to {MOST_CASES:,} combinations, except in `tune`"
                )
            each = [impl.at(config) for config in configs or [{}]]
            found += [dataclasses.replace(each[0], is_tuned=True)] if impl.is_tuned and configs else each
        return tuple(found)


def _configs(impl: Impl, shape: Shape, most: int) -> list[Config]:
    return list(map(impl.space.config, itertools.islice(impl.space.points(shape), most)))
