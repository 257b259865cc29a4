"""Turns a job's config into its cases. Nothing here imports Hydra."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config import inputs, ops, params, secrets, shapes
from runner.config.catalog import Catalog
from runner.config.schema import Config, count, validated
from runner.core.case import Case, DeviceSpec, Dtype, Impl, Timing
from runner.core.errors import UsageError, unknown
from runner.core.rows import as_json
from runner.core.step import COUNT, PROFILED


def of_job(job: Config, catalog: Catalog) -> list[Case]:
    op, timing = ops.parse(job["op"], catalog), validated(Timing, job["timing"], "timing")
    if timing.cache not in (None, "cold", "hot"):
        raise unknown("timing.cache", timing.cache, ("cold", "hot"))
    if timing.clock not in (None, "cupti", "events"):
        raise unknown("timing.clock", timing.clock, ("cupti", "events"))
    variants = [v for v in op.variants if (v.name in job["variant"] if job["variant"] else v.default)]
    budget = params.budget(job["budget"]) if job.get("budget") else None
    chosen = {v.name: params.chosen(v, job["impl"], is_tuning=bool(budget)) for v in variants}
    variants = [variant for variant in variants if chosen[variant.name]]
    dtypes = [job["dtype"]] if job["dtype"] else [catalog.read("dtype", n) for n in op.dtypes]
    devices = [catalog.read("device", name) for name in job["device"].get("each_present", ())]
    fields = _shapes(job, op, variants)
    check_size(len(fields) * len(variants) * len(dtypes))

    cases = []
    for device in (DeviceSpec(**config) for config in devices or [job["device"]]):
        if not (device.backend and device.timer):
            raise UsageError(f"the file of device {device.name} needs a `backend` and a `timer`")
        settings = _settings(job, timing, device)
        # A problem's sizes and candidates are for a GPU, so `auto` means the CPU only where there is none.
        gpus = (one["name"] for one in devices if op.problem and one["name"] != "cpu")
        yields_to = tuple(gpus) if device.name == "cpu" else ()
        impls = {
            v.name: params.Configs(
                its if job["impl"] and not budget else _meant_for(device, its, catalog), v, op
            )
            for v in variants
            for its in [chosen[v.name]]
        }
        for dtype in (Dtype(**config) for config in dtypes):
            cases += [
                Case(
                    op.name, op.file, v.name, shape, dtype, device,
                    inputs.at_shape(v.inputs, shape, Path(op.file), catalog), v.backward, v.baseline,
                    impls[v.name].at(shape), timing, job["seed"], job["repeat"], settings, op.matrix,
                    job.get("profile", False), v.fixed, op.problem, yields_to, secrets.values(job),
                    op.switches, budget, step and step | {"dtype": op.dtypes[0], "baseline": v.baseline},
                )
                for shape, step in fields
                for v in variants
            ]  # fmt: skip
    return cases


def check_size(cases: int) -> None:
    if cases > shapes.MOST_CASES:
        raise UsageError(f"this sweep has {cases:,} cases or more, and the limit is {shapes.MOST_CASES:,}")


def check_names(jobs: Sequence[Config], catalog: Catalog) -> None:
    """A name that is typed must belong to at least one op of the sweep."""
    parsed = [ops.parse(job["op"], catalog) for job in jobs]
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
    if jobs[0].get("budget"):
        params.require_one_to_tune(
            [(v, job) for job, op in zip(jobs, parsed, strict=True) for v in op.variants]
        )


def _meant_for(device: DeviceSpec, impls: tuple[Impl, ...], catalog: Catalog) -> tuple[Impl, ...]:
    """An opt-in device and the others leave out each other's impls, unless none would remain."""

    def is_meant(needed: tuple[str, ...]) -> bool:
        if device.opt_in or device.kind in needed:
            return device.kind in needed
        return not needed or not all(catalog.read("device", name).get("opt_in") for name in needed)

    return tuple(impl for impl in impls if is_meant(impl.needs.devices)) or impls


def _known_fields(job: Config, op: ops.Op) -> list[str]:
    if op.fields is not None:
        return list(op.fields)
    written = shapes.written_fields(job["shape"] or op.shapes)
    in_expressions = {name for v in op.variants for impl in v.impls for name in params.fields_of(impl)}
    return written + sorted(_used_fields(op.variants) | in_expressions) or list(job["shape_overrides"])


def _used_fields(variants: Sequence[ops.Variant]) -> set[str]:
    used: set[str] = set()
    for variant in variants:
        calls = [call for impl in variant.impls for call in (impl.call, impl.reference)]
        used |= inputs.count_fields(variant.inputs) | inputs.range_fields(variant.inputs)
        used |= inputs.argument_fields(variant.inputs)
        values = [impl.space.params for impl in variant.impls]
        used |= inputs.named_fields([variant.inputs, values, *(call.kwargs for call in calls)])
    return used


def _shapes(job: Config, op: ops.Op, variants: list[ops.Variant]) -> list[tuple[shapes.Shape, Config]]:
    """Each with its part in the op's `step`."""
    known, used, defaults = _known_fields(job, op), _used_fields(variants), op.fields or {}
    overrides = {name: values for name, values in job["shape_overrides"].items() if name in known}
    counts = {name for variant in variants for name in inputs.count_fields(variant.inputs)}
    counts |= {name for name, default in defaults.items() if type(default) is int and default >= 0}

    for name in set(op.matrix).difference(known):
        raise unknown("shape field", name, known, f"{op.file}: matrix")

    unique: dict[str, tuple[shapes.Shape, Config]] = {}
    for written, file in shapes.expand(job["shape"] or op.shapes, overrides):
        part = {} if op.step is None else op.step | _part_in_step(written, file or op.file)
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
        _, earlier = unique.get(key := as_json(shape), (shape, {}))
        unique[key] = (
            shape,
            part | {name: part[name] + earlier[name] for name in (COUNT, PROFILED) if earlier},
        )
    return list(unique.values())


def _part_in_step(fields: shapes.Shape, file: str) -> Config:
    """Takes those out of `fields`."""
    if type(profiled := fields.pop(PROFILED, 0)) not in (int, float) or not profiled >= 0:
        raise UsageError(f"{file}: {PROFILED} must be a time in microseconds, not {profiled!r}")
    return {COUNT: count(fields.pop(COUNT, 1), f"{file}: {COUNT}"), PROFILED: profiled}


def _hint(missing: str, shape: shapes.Shape) -> str:
    for wanted in (missing, "grid", "cases"):
        if nearest := difflib.get_close_matches(wanted, shape, n=1):
            return f"; it has '{nearest[0]}', where you may mean '{wanted}'"
    return f"; it has {', '.join(shape) or 'none'}"


def _settings(job: Config, timing: Timing, device: DeviceSpec) -> dict[str, Any]:
    settings = {"threads": job["threads"], "cache": timing.cache or device.cache}
    if timing.cuda_graph and device.name.startswith(("cuda", "rocm")):
        settings["cuda_graph"] = True
    return settings | {key: setting(secrets.hidden(job), key) for key in job["swept"]}


def setting(job: Config, key: str) -> Any:
    """The value of a dotted key, or None if the job has none."""
    value: Any = job
    for step in ("timing.name" if key == "timing" else key).split("."):
        value = value[int(step)] if isinstance(value, list) else (value or {}).get(step)
    return value
