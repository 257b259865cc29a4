"""Composes each of a command's jobs once, and finds every mistake that can be found without torch."""

import re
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
_SETS_THE_WORK = re.compile(r"seed|timing(\..+)?|op\..+")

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
        if command.checks_names:
            cases.check_names(list(jobs.values()), composer.catalog)
        planned.append({})
        for overrides, job in jobs.items():
            planned[-1][overrides] = job, (its := cases.of_job(job, composer.catalog))
            foreseen.add(its, sizes[overrides])

    made: list[tuple[SweepPart, Config, list[Case]]] = []
    tally = _Tally(command.repeats)
    for part, ready in zip(command.parts, planned, strict=True):
        for overrides in part.jobs():
            job, its = ready.get(overrides) or (
                job := _job(part, overrides, composer),
                cases.of_job(job, composer.catalog),
            )
            made.append((part, job, its))
            tally.add(its)
    for place, keys in (_telling_keys(made) if command.parts[1:] else {}).items():
        part, job, _ = made[place]
        job = job | {"swept": [*job["swept"], *sorted(keys.difference(job["swept"]))]}
        made[place] = part, job, cases.of_job(job, composer.catalog)
    return SweepPlan([job for _, job, _ in made], [case for _, _, its in made for case in its])


def _telling_keys(made: Sequence[tuple[SweepPart, Config, list[Case]]]) -> dict[int, set[str]]:
    """The keys that must join a job's rows, or they would be taken for those of another part's job."""
    sharing: dict[object, set[int]] = {}
    for place, (_, _, its) in enumerate(made):
        for case in its:
            for impl in case.impls:
                sharing.setdefault(rows.key_of(rows.identity(case, impl)), set()).add(place)
    found: dict[int, set[str]] = {}
    for places in {frozenset(places) for places in sharing.values() if len(places) > 1}:
        typed = {key.lstrip("+~").partition("=")[0] for place in places for key in made[place][0].axes}
        for key in filter(_SETS_THE_WORK.fullmatch, typed):
            if len({rows.as_json(cases.setting(made[place][1], key)) for place in places}) > 1:
                for place in places:
                    found.setdefault(place, set()).add(key)
    return found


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
