"""Composes a command's jobs, and turns a job's config into its cases."""

import difflib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import inputs, ops, shapes
from runner.config.catalog import FILE, Catalog
from runner.config.command import Command
from runner.config.schema import Device, Dtype, Timing, count
from runner.errors import UsageError, unknown
from runner.spec import CaseSpec, Impl

Config = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    jobs: list[Config]
    cases: list[CaseSpec]  # of one repeat


def plan_command(command: Command, catalog: Catalog) -> Plan:
    """Finds every mistake that can be found without torch, before the first job runs."""
    plan, counts = Plan([], []), Counter[tuple[str, str | None]]()
    for multirun in command.multiruns:
        jobs = [compose(overrides, catalog) for overrides in multirun.jobs()]
        _check_names(jobs, [ops.parse(job["op"], catalog) for job in jobs])
        for job in jobs:
            plan.jobs.append(job)
            plan.cases.extend(cases := plan_job(job, catalog))
            counts.update((case.device.kind, case.device.never_with) for case in cases)
            _check_size(_most_measured(counts) * command.repeats)
    return plan


def overshadowed(cases: Sequence[CaseSpec]) -> CaseSpec | None:
    """A case that will not be measured, since it differs from an earlier one only in what no row holds."""
    first: dict[tuple[str, ...], object] = {}
    for case in cases:
        place: tuple[str, ...] = (case.op, case.variant, case.dtype.name, case.device.name)
        place += (shapes.as_json(case.shape), shapes.as_json(case.settings))
        for impl in case.impls:
            work = (case.seed, case.timing, case.inputs, case.backward, impl)
            if first.setdefault((*place, impl.label), work) != work:
                return case
    return None


def resolved(config: DictConfig) -> Config:
    try:
        job: Config = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[assignment]
    except OmegaConfBaseException as error:
        file = OmegaConf.select(config, f"{str(error.full_key).partition('.')[0]}.{FILE}", default=None)
        raise UsageError(
            f"{f'{file}: ' if file else ''}{error.full_key}: {str(error).splitlines()[0]}"
        ) from None
    job["threads"] = job["threads"] or available_cores()
    return job


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def plan_job(job: Config, catalog: Catalog) -> list[CaseSpec]:
    op, timing = ops.parse(job["op"], catalog), Timing(**job["timing"])
    timing.validate()
    variants = [v for v in op.variants if (v.name in job["variant"] if job["variant"] else v.default)]
    chosen = {
        v.name: tuple(impl for impl in v.impls if impl.name in (job["impl"] or v.by_default))
        for v in variants
    }
    variants = [variant for variant in variants if chosen[variant.name]]
    dtypes = [job["dtype"]] if job["dtype"] else [catalog.read("dtype", n) | {"name": n} for n in op.dtypes]
    devices = [catalog.read("device", name) | {"name": name} for name in job["device"]["each_present"]]
    fields = _shapes(job, op, variants)
    _check_size(len(fields) * len(variants) * len(dtypes))

    cases = []
    for device in (Device(**config) for config in devices or [job["device"]]):
        if not device.clock:
            raise UsageError(f"the file of device {device.name} needs a `clock`")
        settings = _settings(job, timing, device)
        impls = {
            name: its if job["impl"] else _meant_for(device, its, catalog) for name, its in chosen.items()
        }
        for dtype in (Dtype(**config) for config in dtypes):
            cases += [
                CaseSpec(
                    op.name, op.file, v.name, shape, dtype, device, v.inputs, v.backward, v.baseline,
                    impls[v.name], timing, job["seed"], job["repeat"], settings, op.matrix,
                    job.get("profile", False),
                )
                for shape in fields
                for v in variants
            ]  # fmt: skip
    return cases


def compose(overrides: list[str], catalog: Catalog) -> Config:
    try:
        with hydra.initialize(config_path=None, version_base="1.3"):
            return resolved(hydra.compose("config", overrides))
    except (HydraException, OmegaConfBaseException) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, UsageError):
            raise cause from None
        missing = error.missing_cfg_file or "" if isinstance(error, MissingConfigException) else ""
        if missing.startswith("shape/") and missing.endswith("/default"):
            group = missing.removesuffix("/default")
            options = ", ".join([*catalog.options(group), "all"])
            raise UsageError(
                f"there is no {missing}.yaml; add one, or pass shape= with one of {options}"
            ) from None
        key = getattr(cause, "full_key", None)
        lines = (str(error).strip() or str(cause)).splitlines()[:1] + str(cause).strip().splitlines()[:1]
        raise UsageError(f"{key + ': ' if key else ''}{': '.join(dict.fromkeys(lines))}") from None


def _meant_for(device: Device, impls: tuple[Impl, ...], catalog: Catalog) -> tuple[Impl, ...]:
    """An opt-in device and the others leave out each other's impls, unless none would remain."""

    def is_meant(needed: tuple[str, ...]) -> bool:
        if device.opt_in or device.kind in needed:
            return device.kind in needed
        return not needed or not all(catalog.read("device", name).get("opt_in") for name in needed)

    return tuple(impl for impl in impls if is_meant(impl.needs.devices)) or impls


def _most_measured(counts: Counter[tuple[str, str | None]]) -> int:
    """`counts` has the cases of each kind of device, named with the kind that is never present beside it."""
    return counts.total() - sum(
        min(cases, counts[other, None]) for (_, other), cases in counts.items() if other
    )


def _check_size(cases: int) -> None:
    if cases > shapes.MOST_CASES:
        raise UsageError(f"this sweep has {cases:,} cases or more, and the limit is {shapes.MOST_CASES:,}")


def _check_names(jobs: list[Config], parsed: list[ops.Op]) -> None:
    """A name that is typed must belong to at least one op of the sweep."""
    variants = [variant for op in parsed for variant in op.variants]
    valid = {
        "variant": [variant.name for variant in variants],
        "impl": [impl.name for variant in variants for impl in variant.impls],
    }
    where = parsed[0].file if len({op.file for op in parsed}) == 1 else ""
    for kind, names in valid.items():
        for name in jobs[0][kind] or ():
            if name not in names:
                raise unknown(kind, name, names, where)
    known = [name for job, op in zip(jobs, parsed, strict=True) for name in _known_fields(job, op)]
    for name in jobs[0]["shape_overrides"]:
        if name not in known:
            raise unknown("shape field", name, known, where)


def _known_fields(job: Config, op: ops.Op) -> list[str]:
    if op.fields is not None:
        return list(op.fields)
    written = shapes.written_fields(job["shape"] or {})
    return written + sorted(_used_fields(op.variants)) or list(job["shape_overrides"])


def _used_fields(variants: Sequence[ops.Variant]) -> set[str]:
    used: set[str] = set()
    for variant in variants:
        calls = [call for impl in variant.impls for call in (impl.call, impl.reference)]
        used |= inputs.count_fields(variant.inputs) | inputs.range_fields(variant.inputs)
        used |= inputs.named_fields([variant.inputs, *([call.kwargs, call.params] for call in calls)])
    return used


def _shapes(job: Config, op: ops.Op, variants: list[ops.Variant]) -> list[shapes.Shape]:
    known, used, defaults = _known_fields(job, op), _used_fields(variants), op.fields or {}
    overrides = {name: values for name, values in job["shape_overrides"].items() if name in known}
    counts = {name for variant in variants for name in inputs.count_fields(variant.inputs)}
    counts |= {name for name, default in defaults.items() if type(default) is int and default >= 0}

    for name in set(op.matrix).difference(known):
        raise unknown("shape field", name, known, f"{op.file}: matrix")

    unique = {}
    for written, file in shapes.expand(job["shape"] or {}, overrides):
        shape = defaults | written
        for name in written.keys() - known:
            raise unknown("shape field", name, known, file)
        for name in sorted(used - shape.keys()):
            if not file:
                raise UsageError(
                    f"{op.file}: the field '{name}' has no value; add shape/{op.name}/default.yaml, "
                    f"or pass shape.{name}=N"
                )
            raise UsageError(
                f"{file}: a case lacks the field '{name}', which {op.file} uses{_hint(name, shape)}"
            )
        for name in counts:
            where = f"shape.{name}" if name in overrides else f"{file or op.file}: {name}"
            if isinstance(shape[name], list):
                raise UsageError(f"{where} must be one number; put a list of values under `grid:`")
            shape[name] = count(shape[name], where)
        unique[shapes.as_json(shape)] = shape
    return list(unique.values())


def _hint(missing: str, shape: shapes.Shape) -> str:
    for wanted in (missing, "grid", "cases"):
        if nearest := difflib.get_close_matches(wanted, shape, n=1):
            return f"; it has '{nearest[0]}', where you may mean '{wanted}'"
    return f"; it has {', '.join(shape) or 'none'}"


def _settings(job: Config, timing: Timing, device: Device) -> dict[str, Any]:
    settings = {"threads": job["threads"], "cache": timing.cache or device.cache}
    if timing.cuda_graph and device.name.startswith(("cuda", "rocm")):
        settings["cuda_graph"] = True
    for key in job["swept"]:
        value: Any = job
        for step in ("timing.name" if key == "timing" else key).split("."):
            value = value[int(step)] if isinstance(value, list) else value.get(step, {})
        settings[key] = value
    return settings
