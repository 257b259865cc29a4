"""Finds a table's rows among stored runs, and remembers where they were measured."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from docs.figures import page
from runner.config import command, plan
from runner.config.catalog import Catalog
from runner.config.compose import Composer
from runner.config.shapes import Shape
from runner.core.rows import as_json
from runner.report import text
from runner.results.runs import Results

_CACHE = {"cuda": "cold"}
# The libraries that a table names beside torch: the compiler on each device, and the peer of each impl.
_LIBRARIES = {"cpu": "numba", "cuda": "numba_cuda", "opencl": "pyopencl"}
_PEERS = {"fbgemm": ("fbgemm_gpu", "fbgemm_gpu_cpu"), "xformers": ("xformers",), "torchao": ("torchao",)}


class Absent(Exception):
    """The runs lack a time that the table shows."""


@functools.cache
def shapes(op: str, names: str, *overrides: str) -> list[Shape]:
    """The cases of shape files, with every field."""
    catalog = Catalog()
    words = [f"op={op}", f"shape={names}", "device=cpu", *overrides]
    cases = plan.plan_command(command.parse(words, catalog), Composer(catalog)).cases
    return list({as_json(case.shape): case.shape for case in cases}.values())


class Lookup:
    def __init__(self, runs: Sequence[Results]) -> None:
        self._rows: dict[tuple[Any, ...], tuple[dict[Any, Any], Results]] = {}
        self._used: dict[tuple[str, int, str, str], dict[str, str]] = {}
        for run in runs:
            for row in run.rows:
                settings, device = dict(row["params"]), row["device"].partition(":")[0]
                threads = settings.pop("threads")
                if settings == {"cache": _CACHE.get(device, "hot")} and not row["manual_code"]:
                    case = row["op"], row["variant"], row["dtype"], device, as_json(row["shape"])
                    self._rows[*case, threads if device == "cpu" else 1, row["impl"]] = row, run

    def case(self, op: str, variant: str, dtype: str, device: str, shape: Shape, threads: int = 1) -> "Case":
        return Case(self, (op, variant, dtype, device, as_json(shape), threads))

    def row(self, case: tuple[Any, ...], impl: str) -> dict[Any, Any]:
        op, variant, dtype, device, shape, _ = case
        if (*case, impl) not in self._rows:
            raise Absent(f"no run has {impl} for {op} {variant} {dtype} on {device} at {shape}")
        row, run = self._rows[*case, impl]
        if row["status"] != "ok":
            raise Absent(f"{impl} for {op} {variant} on {device} is {row['status']}: {row['reason']}")
        versions = run.record.get("versions", {})
        named = ("torch", _LIBRARIES[device], *_PEERS.get(impl, ()))
        self._used.setdefault((row["hardware"], row["repeats"], row["clock"], run.name), {}).update(
            {name: versions[name] for name in named if name in versions}
        )
        return row

    def origins(self) -> list[str]:
        used = self._used.items()
        return sorted(
            {
                page.origin(hardware, versions, repeats, clock)
                for (hardware, repeats, clock, _), versions in used
            }
        )


@dataclass(frozen=True)
class Case:
    lookup: Lookup
    key: tuple[Any, ...]

    def __getitem__(self, impl: str) -> dict[Any, Any]:
        return self.lookup.row(self.key, impl)

    def time(self, impl: str, column: str = "time_us") -> str:
        return text.duration(self[impl][column])

    def times(self, *impls: str) -> page.Line:
        return {f"`{impl}`": self.time(impl) for impl in impls}

    def gain(self, *rivals: str, impl: str = "numba") -> float:
        """Over the fastest rival, from paired rounds."""
        return float(self[impl]["speedup"] / max(self[rival]["speedup"] for rival in rivals))

    def over(self, *rivals: str, impl: str = "numba") -> str:
        return text.times_as_fast(self.gain(*rivals, impl=impl))

    def call_over(self, rival: str, impl: str = "numba") -> str:
        return text.times_as_fast(self[rival]["call_us"] / self[impl]["call_us"])

    def roof(self) -> str:
        return f"{self['numba']['roof_fraction']:.0%}"
