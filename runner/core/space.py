"""The configs of an impl: a value for each of its `params`, such that `where` holds."""

import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.core import expressions
from runner.core.errors import UsageError

Config = dict[str, Any]
Constraint = str | Callable[..., object]  # a function takes params and shape fields by name
Point = tuple[int, ...]  # a config as the position of each of its values

# A walk gives up after so many values in a row that lead to no config.
MOST_DEAD_ENDS = 200_000


class TooConstrained(UsageError):
    pass


@dataclass(frozen=True)
class Space:
    params: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    where: tuple[Constraint, ...] = ()

    @property
    def size(self) -> int:
        """Before `where`."""
        return math.prod(map(len, self.params.values()))

    @property
    def fields(self) -> set[str]:
        """The shape fields that `where` needs."""
        return set().union(*map(_names_in, self.where)).difference(self.params)

    def config(self, point: Point) -> Config:
        return {
            name: values[place] for (name, values), place in zip(self.params.items(), point, strict=False)
        }

    def allows(self, config: Config, shape: Mapping[str, Any]) -> bool:
        return all(_holds(one, {**shape, **config}) for one in self.where)

    def points(
        self,
        shape: Mapping[str, Any],
        shuffled: random.Random | None = None,
        patience: int = MOST_DEAD_ENDS,
        barren: set[Point] | None = None,
    ) -> Iterator[Point]:
        """The allowed ones, lazily. A constraint cuts a branch off as soon as its params have values.

        Walks that share `barren` never search again a branch that one of them has found empty.
        """
        names, dead_ends, found = list(self.params), 0, 0
        barren = set() if barren is None else barren
        due: list[list[Constraint]] = [[] for _ in range(len(names) + 1)]
        for one in self.where:
            needed = names if _takes_all(one) else _names_in(one).intersection(names)
            due[max((names.index(name) + 1 for name in needed), default=0)].append(one)

        def below(point: Point) -> Iterator[Point]:
            nonlocal dead_ends, found
            known = {**shape, **self.config(point)}
            if not all(_holds(one, known) for one in due[len(point)]):
                if (dead_ends := dead_ends + 1) > patience:
                    raise TooConstrained(
                        f"`where` refused {patience:,} configs in a row; "
                        "put the params that it names first, or give them fewer values"
                    )
            elif len(point) == len(names):
                dead_ends, found = 0, found + 1
                yield point
            elif point not in barren:
                count, before = len(self.params[names[len(point)]]), found
                start = shuffled.randrange(count) if shuffled else 0
                for step in range(count):
                    yield from below((*point, (start + step) % count))
                if found == before:
                    barren.add(point)

        return below(())


def _holds(constraint: Constraint, names: Mapping[str, Any]) -> bool:
    """One that divides by zero does not."""
    try:
        if isinstance(constraint, str):
            return bool(expressions.evaluate(constraint, names))
        wanted = names if _takes_all(constraint) else _names_in(constraint).intersection(names)
        return bool(constraint(**{name: names[name] for name in wanted}))
    except (UsageError, ZeroDivisionError) as error:
        if isinstance(error.__cause__ or error, ZeroDivisionError):
            return False
        raise


def _names_in(constraint: Constraint) -> frozenset[str]:
    if isinstance(constraint, str):
        return expressions.names_in(constraint)
    parameters = inspect.signature(constraint).parameters.values()
    return frozenset(
        one.name for one in parameters if one.kind != one.VAR_KEYWORD and one.default is one.empty
    )


def _takes_all(constraint: Constraint) -> bool:
    return callable(constraint) and inspect.getfullargspec(constraint).varkw is not None
