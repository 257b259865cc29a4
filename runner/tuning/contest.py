"""One impl's search on one case: its tries so far, its finalists, and its winner."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from runner.core import rows, stats
from runner.core.case import Case, Impl
from runner.core.rows import Row, as_json
from runner.core.space import Config, Point
from runner.tuning.search import Search

Record = dict[str, Any]  # a line of tries.jsonl, or an entry of tuned.json

# So many of the fastest configs meet at the end, of those within so many times the best time.
FINALISTS, IN_THE_RUNNING = 5, 2
_SAME_KERNEL = ("op", "variant", "impl", "dtype", "device", "settings")


class Contest:
    def __init__(
        self, case: Case, impl: Impl, defaults: Config, tries: Sequence[Record], winners: Sequence[Record]
    ) -> None:
        """`tries` and `winners` are all that the run has. A search goes on from its own."""
        assert case.budget
        self._case, self._impl, self._space, self._budget = case, impl, impl.space, case.budget
        self._places = {
            name: {as_json(value): place for place, value in enumerate(values)}
            for name, values in impl.space.params.items()
        }
        self._head = {
            name: rows.identity(case, impl).get(name, case.settings) for name in (*_SAME_KERNEL, "shape")
        }
        self.default = impl.call.params | defaults
        if self._point(self.default) and not impl.space.allows(self.default, case.shape):
            self.default = impl.call.params

        kernel, shape = _kernel_of(self._head), as_json(case.shape)
        earlier = [one for one in winners if _kernel_of(one) == kernel and as_json(one["shape"]) != shape]
        self._search = Search(
            impl.space,
            case.shape,
            self._budget.tries,
            case.seed,
            first=filter(None, [self._point(self.default)]),
            winners=filter(None, map(self._point, _promising(earlier))),
        )
        self._tries: dict[Point, Record] = {}
        self._spent_s = 0.0
        for one in tries:
            if as_json(one["shape"]) == shape and _kernel_of(one) == kernel:
                self._note(one)

    @property
    def seconds_left(self) -> float:
        return (self._budget.seconds or math.inf) - self._spent_s

    @property
    def tries_left(self) -> float:
        """An estimate, where the budget is a time."""
        usual_s = statistics.median([one["seconds"] for one in self._tries.values()] or [0])
        return min(self._search.tries_left, self.seconds_left / max(usual_s, 1e-3))

    def ask(self, count: int) -> list[Config]:
        return list(map(self._space.config, self._search.ask(count) if self.seconds_left > 0 else ()))

    def tell(self, config: Config, figures: Record, seconds: float) -> Record:
        self._note(record := self._head | {"params": config} | figures | {"seconds": round(seconds, 4)})
        return record

    def least(self, figure: str) -> float:
        return min((one[figure] for one in self._tries.values() if one["status"] == "ok"), default=math.inf)

    def standing(self) -> str:
        best = self.finalists()[:1]
        leader = (
            f"best {self.least('time_us'):.4g} µs with {self._impl.at(best[0]).label}"
            if best
            else "none right"
        )
        return f"try {len(self._tries)}, {leader}"

    def finalists(self) -> list[Config]:
        costs, limit = self._search.costs, IN_THE_RUNNING * self.least("time_us")
        return [self._space.config(one) for one in self._ranked() if costs[one] <= limit]

    def entrants(self) -> list[Config]:
        """The default comes first, to be the baseline if this impl is. It stays out if it has failed."""
        finalists, tried = self.finalists(), self._tries.get(self._point(self.default) or (), {})
        others = [one for one in finalists if as_json(one) != as_json(self.default)]
        return [self.default, *others] if tried.get("status", "ok") == "ok" else others

    def only_failure(self) -> tuple[Config, Record] | None:
        """The first config and what became of it, if configs were tried and none was right."""
        if not self._tries or self.finalists():
            return None
        point, record = min(self._tries.items(), key=lambda pair: pair[1]["status"] == "skipped")
        return self._space.config(point), record | {
            "reason": f"{record['reason']} (no try of {len(self._tries)} was right)"
        }

    def refused(self, final: Sequence[Row]) -> list[Record]:
        """What the full checks have found of configs that had passed as tries."""
        return [
            self.tell(config, {"status": row["status"], "reason": row["reason"]}, 0)
            for config in self.finalists()
            if (row := self._row(final, config)) and row["status"] != "ok"
        ]

    def winner(self, final: Sequence[Row]) -> Record | None:
        """Its figures are those of the paired rounds of `final`."""
        timed = [
            (one, row)
            for one in self.entrants()
            if self._point(one) and (row := self._row(final, one)) and row["status"] == "ok"
        ]
        if not timed:
            return None
        timed.sort(key=lambda pair: pair[1]["time_us"])
        verdicts = stats.verdicts([row["raw_us"] for _, row in timed], self._case.device.tie_below)
        (best, row), *ties = (
            pair for pair, verdict in zip(timed, verdicts, strict=True) if verdict != "slower"
        )
        default = self._row(final, self.default) or {}
        has_baseline = any(
            one["impl"] == self._case.baseline and one["label"] == row["baseline"] for one in final
        )
        return self._head | {
            "hardware": row["hardware"],
            "params": best,
            "time_us": row["time_us"],
            "where": [one for one in self._space.where if isinstance(one, str)],
            "ties": [config for config, _ in ties],
            "runners_up": [
                one for one in map(self._space.config, self._ranked()) if as_json(one) != as_json(best)
            ],
            "baseline": row["baseline"] if has_baseline else None,
            "gain_over_baseline": row["speedup"] if has_baseline else None,
            "default": self.default,
            "gain_over_default": stats.ratio(default["raw_us"], row["raw_us"]).value
            if "raw_us" in default
            else None,
            "tries": len(self._tries),
            "failed_tries": sum(one["status"] != "ok" for one in self._tries.values()),
            "seconds": round(self._spent_s, 2),
        }

    def _ranked(self) -> list[Point]:
        costs = self._search.costs
        return [
            point for point in sorted(costs, key=costs.__getitem__)[:FINALISTS] if costs[point] < math.inf
        ]

    def _note(self, record: Record) -> None:
        if point := self._point(record["params"]):
            self._tries[point] = record
            self._spent_s += record["seconds"]
            self._search.tell(point, record.get("time_us", math.inf))

    def _point(self, config: Config) -> Point | None:
        """None if it is not in the space."""
        point = tuple(places.get(as_json(config.get(name)), -1) for name, places in self._places.items())
        return None if -1 in point else point

    def _row(self, final: Sequence[Row], config: Config) -> Row | None:
        key = rows.key_of(rows.identity(self._case, self._impl.at(config)))
        return next((row for row in final if rows.key_of(row) == key), None)


def _kernel_of(record: Record) -> str:
    return as_json([record[name] for name in _SAME_KERNEL])


def _promising(earlier: Sequence[Record]) -> list[Config]:
    """The latest winners, and those that came close to the last."""
    winners = {as_json(one["params"]): one["params"] for one in reversed(earlier)}
    return [*list(winners.values())[:FINALISTS], *(earlier[-1]["runners_up"] if earlier else ())]
