"""Composes each of a command's jobs once, and finds every mistake that can be found without torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from runner.config import cases
from runner.config.command import Command, SweepPart
from runner.config.compose import Composer
from runner.config.schema import Config
from runner.core import rows
from runner.core.case import Case

# The swept keys that decide how many cases a job has.
_SIZING = ("op", "shape", "device")

_Overrides = tuple[str, ...]


@dataclass(frozen=True)
class SweepPlan:
    jobs: list[Config]
    cases: list[Case]  # of one repeat


def plan_command(command: Command, composer: Composer) -> SweepPlan:
    """One job of each size is composed first, so that a sweep over the limit is refused at once."""
    planned: list[dict[_Overrides, tuple[Config, list[Case]]]] = []
    foreseen = _Tally(command.repeats)
    for part in command.parts:
        sizes = _jobs_of_each_size(part)
        jobs = {overrides: _job(part, overrides, composer) for overrides in sizes}
        cases.check_names(list(jobs.values()), composer.catalog)
        planned.append({})
        for overrides, job in jobs.items():
            planned[-1][overrides] = job, (its := cases.of_job(job, composer.catalog))
            foreseen.add(its, sizes[overrides])

    plan, tally = SweepPlan([], []), _Tally(command.repeats)
    for part, ready in zip(command.parts, planned, strict=True):
        for overrides in part.jobs():
            job, its = ready.get(overrides) or (
                job := _job(part, overrides, composer),
                cases.of_job(job, composer.catalog),
            )
            plan.jobs.append(job)
            plan.cases.extend(its)
            tally.add(its)
    return plan


def first_duplicate_case(planned: Sequence[Case]) -> Case | None:
    """A case that will not be measured, since it differs from an earlier one only in what no row holds."""
    first: dict[object, object] = {}
    for case in planned:
        for impl in case.impls:
            work = (case.seed, case.timing, case.inputs, case.backward, impl)
            if first.setdefault(rows.key_of(rows.identity(case, impl)), work) != work:
                return case
    return None


def _job(part: SweepPart, overrides: _Overrides, composer: Composer) -> Config:
    job = composer.job(overrides)
    return job | {"shape_overrides": part.shape_overrides | job["shape_overrides"]}


def _jobs_of_each_size(part: SweepPart) -> Counter[_Overrides]:
    """The first job of each size, with the number of jobs that it stands for."""
    sizing = [place for place, key in enumerate(part.axes) if key in _SIZING]
    first: dict[_Overrides, _Overrides] = {}
    return Counter(first.setdefault(tuple(job[place] for place in sizing), job) for job in part.jobs())


class _Tally:
    """Holds the cases to their limit. Of two devices that are never both present, the larger counts."""

    def __init__(self, repeats: int) -> None:
        self._repeats, self._counts = repeats, Counter[tuple[str, str | None]]()

    def add(self, more: Sequence[Case], times: int = 1) -> None:
        counts = self._counts
        for case in more:
            counts[case.device.kind, case.device.never_with] += times
        twice = sum(min(count, counts[other, None]) for (_, other), count in counts.items() if other)
        cases.check_size((counts.total() - twice) * self._repeats)
