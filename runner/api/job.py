"""The keywords of a Python call, as the jobs that Hydra would compose from files."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from runner.api import given
from runner.config.catalog import FILE, Catalog
from runner.config.op_schema import OpKeys
from runner.config.schema import Config, Job, as_list, check_keys, count
from runner.core.case import Timing
from runner.core.errors import UsageError, unknown

_COMMAND_KEYS = (
    "timing",
    "threads",
    "seed",
    "dtype",
    "device",
    "shape",
    "variant",
    "impl",
    "profile",
    "budget",
)
_CALL_KEYS = ("args", "isolate", "out", "repeats", "dump_code", "manual_code")


def jobs(impls: Mapping[str, Any], args: Any, keys: Config, catalog: Catalog, origin: str) -> list[Config]:
    """One for each combination of `dtype`, `device`, `threads` and `seed`, any of which may be a list."""
    if not isinstance(impls, Mapping) or not impls:
        raise UsageError('name each impl, as in runner.bench({"torch": f, "mine": g}, args=(x, w))')
    for key in keys.keys() - {*OpKeys.__annotations__, *_COMMAND_KEYS}:
        raise unknown("keyword", key, [*OpKeys.__annotations__, *_COMMAND_KEYS, *_CALL_KEYS], origin)
    keys = {key: value for key, value in keys.items() if value is not None}
    op = {key: value for key, value in keys.items() if key not in _COMMAND_KEYS}
    op = {"name": origin.rpartition(".")[2]} | op | {"impls": dict(impls), FILE: origin}
    args = None if "inputs" in op and args is None else given.as_arguments(args)
    if args is not None and "inputs" in op:
        raise UsageError("give `args` or `inputs`, not both")

    held = given.tensors_in(args, op)
    asked = keys.get("dtype", op.get("dtypes"))
    dtypes = as_list(given.dtype_of(held, catalog) if asked is None else asked)
    devices = as_list(keys.get("device", given.device_of(held)))
    threads = [count(n, "threads", 1) for n in as_list(keys.get("threads", torch.get_num_threads()))]
    seeds = [count(n, "seed") for n in as_list(keys.get("seed", 0))]
    shared: Config = {
        **dataclasses.asdict(Job()),
        "shape": keys.get("shape", given.shape_of(args or ())),
        "timing": _timing(keys.get("timing", "default"), catalog),
        "profile": bool(keys.get("profile")),
        "budget": keys.get("budget"),
        "swept": ["seed"] * (len(seeds) > 1),
        **{key: as_list(keys[key]) for key in ("variant", "impl") if key in keys},
    }
    if not isinstance(shared["shape"], dict):
        raise UsageError(f"shape must be a dict of fields, as a shape file is, not {shared['shape']!r}")

    found, fixed = [], tuple(as_list(op.get("fixed", ())))
    for dtype, device, thread_count, seed in itertools.product(dtypes, devices, threads, seeds):
        own = {"dtype": catalog.read("dtype", str(dtype)), "device": _device(str(device), catalog)}
        own["op"] = dict(op)
        if args is not None:
            own["op"]["inputs"] = given.GivenArguments(args, seed, asked is not None, "device" in keys, fixed)
        found.append(shared | own | {"threads": thread_count, "seed": seed})
    if not found:
        raise UsageError("dtype, device, threads and seed each need at least one value")
    return found


def _timing(timing: Any, catalog: Catalog) -> Config:
    """A file's name, or fields. The field `name` then says which file they change."""
    fields = dict(timing) if isinstance(timing, Mapping) else {"name": timing}
    check_keys(fields, Timing.__annotations__, "timing")
    preset = catalog.read("timing", str(fields.pop("name", "default")))
    return preset | fields


def _device(typed: str, catalog: Catalog) -> Config:
    kind, colon, index = typed.partition(":")
    if colon and not index.isdecimal():
        raise UsageError(f"device={typed}: write a device and its number, as in cuda:0")
    device = catalog.read("device", "rocm" if kind == "cuda" and torch.version.hip else kind)
    return device | {"name": device["name"] + colon + index}
