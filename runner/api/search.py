"""`runner.search`: the tuner's search alone, for a cost that the caller works out."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from runner.config import params as config_params
from runner.config.schema import as_list, count
from runner.core.errors import UsageError, describe, suggest
from runner.core.space import Config, Constraint, Space
from runner.tuning.search import Search


def search(
    params: Mapping[str, Iterable[Any]],
    cost: Callable[..., float | None],
    where: Constraint | Iterable[Constraint] = (),
    budget: int | str = config_params.DEFAULT_TRIES,
    seed: int = 0,
) -> Config:
    """The config with the lowest `cost(**config)` that was found within the budget.

    `params` has the values of each name, and `where` the constraints. No config is tried twice.
    One whose cost raises, or is None, NaN or infinite, uses up a try and cannot win.
    """
    space, limit = _space(params, where), config_params.budget(budget)
    searching, deadline = (
        Search(space, {}, limit.tries, count(seed, "seed")),
        time.monotonic() + (limit.seconds or math.inf),
    )
    first_error = None
    while points := searching.ask():
        try:
            value = math.nan if (found := cost(**space.config(points[0]))) is None else float(found)
        except Exception as error:
            value, first_error = math.nan, first_error or error
        searching.tell(points[0], value if math.isfinite(value) else math.inf)
        if time.monotonic() > deadline:
            break
    if not (costs := searching.costs):
        raise UsageError("no config of `params` meets `where`")
    if costs[best := min(costs, key=costs.__getitem__)] == math.inf:
        cause = f"; the first error was {describe(first_error)}" if first_error else ""
        raise UsageError(f"none of {len(costs)} configs had a finite cost{cause}") from first_error
    return space.config(best)


def _space(params: Mapping[str, Any], where: Any) -> Space:
    if not isinstance(params, Mapping) or not params:
        raise UsageError('`params` must give the values of each name, as in {"block": [64, 128]}')
    values = {
        name: its if isinstance(its, range) else list({repr(one): one for one in as_list(its)}.values())
        for name, its in params.items()
    }
    for name in (name for name, its in values.items() if not its):
        raise UsageError(f"params.{name} has no values")
    space = Space(values, tuple(as_list(where or ())))
    for name in sorted(space.fields):
        raise UsageError(f"`where` names '{name}', which is no param{suggest(name, values)}")
    return space
