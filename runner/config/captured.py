"""Writes the config folder of a captured step. docs/capture.md explains its files."""

import dataclasses
import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from runner.config import cases, inputs
from runner.config.catalog import BUILT_IN, Catalog
from runner.config.files import read_yaml
from runner.config.schema import Config, Job
from runner.core.case import AUTO, Case, DeviceSpec
from runner.core.step import COUNT, DATA, PICKLED, PROFILED, Step, StepOperator

SWEEP, BASELINE = "captured", "torch"


class CapturedFolder:
    def __init__(self, path: Path, step: Step) -> None:
        self.path, self._step, catalog = path, step, Catalog()
        self._dtypes = {catalog.read("dtype", name)["torch"]: name for name in catalog.options("dtype")}
        self._taken = set(catalog.options("op"))
        self._device: Config = catalog.read("device", step.device.partition(":")[0]) | {"name": step.device}
        self._alternatives = read_yaml(BUILT_IN / "alternatives.yaml").content

    @property
    def device(self) -> DeviceSpec:
        return DeviceSpec(**self._device)

    def draft(self, operator: StepOperator) -> list[Case]:
        """Writes it with all that the library may offer. Gives a case for each of its own."""
        operator.op = next(name for name in self._names(operator) if name.lower() not in self._taken)
        self._taken.add(operator.op.lower())
        keys = dict(self._alternatives.get(operator.callee.title, {}))
        ruled_out_by = set(keys.pop("unless", ())).intersection(
            one.callee.title for one in self._step.operators
        )
        operator.alternatives = {} if ruled_out_by else keys
        self.write(operator)
        catalog = Catalog([self.path])
        job = dataclasses.asdict(Job(threads=self._step.threads)) | {"device": self._device}
        job |= {
            "op": catalog.read("op", operator.op),
            "impl": [BASELINE, *operator.alternatives.get("impls", ())],
        }
        written = catalog.read(f"shape/{operator.op}", "default")
        return [
            cases.of_job(job | {"shape": written | {"cases": [one]}}, catalog)[0] for one in written["cases"]
        ]

    def write(self, operator: StepOperator) -> None:
        self._put(f"op/{operator.op}.yaml", self._op_file(operator))
        self._put(f"shape/{operator.op}/default.yaml", _shape_file(operator))
        if operator.callee.code:
            self._put(f"{_module(operator)}.py", self._python_file(operator))

    def remove(self, operator: StepOperator) -> None:
        shutil.rmtree(self.path / "shape" / operator.op)
        for file in (f"op/{operator.op}.yaml", f"{_module(operator)}.py"):
            (self.path / file).unlink(missing_ok=True)
        operator.op = ""

    def finish(self, summary: str) -> None:
        """Writes the sweep, and deletes the tensors and objects that no file names."""
        step, ops = self._step, [one.op for one in self._step.operators if one.op]
        keys = {"description": "The operators of a captured step", "op": ops, "device": step.device}
        if ops:
            self._put(f"sweep/{SWEEP}.yaml", _lines(keys | {"threads": step.threads}))
        self._put("README.md", iter([summary]))
        texts = (
            file.read_text(encoding="utf-8") for kind in ("*.yaml", "*.py") for file in self.path.rglob(kind)
        )
        named = set(re.findall(r"\w+\.p(?:t|kl)\b", "".join(texts)))
        for folder in (self.path / DATA, self.path / PICKLED, self.path / "__pycache__"):
            for file in folder.glob("*"):
                if file.name not in named:
                    file.unlink()
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()

    def _names(self, operator: StepOperator) -> Iterator[str]:
        """The shortest first. One operator may need several files, since each has one signature and dtype."""
        callee = operator.callee
        name, _, overload = callee.title.removeprefix("aten::").partition(".")
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).lstrip("_") + "_fwbw" * callee.backward
        namesakes = [
            one.callee for one in self._step.operators if one.op and one.callee.title == callee.title
        ]
        yield name
        yield f"{name}_{self._dtypes[callee.dtype] if namesakes or not overload else overload.lower()}"
        yield from (f"{name}_{number}" for number in range(2, len(self._taken) + 3))

    def _op_file(self, operator: StepOperator) -> Iterator[str]:
        step, callee, (positional, keywords) = self._step, operator.callee, _arguments(operator)
        ours = dict(operator.alternatives)
        impls = {
            BASELINE: callee.function
            or {(key := "setup" if callee.is_module else "call"): f"{_module(operator)}.{key}"}
        }
        impls |= ours.pop("impls", {})
        bound = "host" if step.is_host_bound else "kernels"
        keys: Config = {
            "description": f"{callee.title}, {operator.us / step.whole_us:.1%} of the captured step",
            "step": {
                "time_us": round(step.time_us, 1),
                "bound": bound,
                "hardware": step.hardware,
                "threads": step.threads,
            },
            "dtypes": [self._dtypes[callee.dtype]],
            "switches": step.switches,
            "backward": callee.backward,
            "autocast": self._dtypes.get(callee.autocast),
            "inplace": [
                place for place, name in enumerate((*positional, *keywords)) if name in operator.written
            ],
            "scratch": sorted(operator.scratch),
            "float64": AUTO,
            "bytes": not callee.is_module and AUTO,
            "flops": any(case.flops for case in operator.cases) and AUTO,
        }
        yield from _lines({key: value for key, value in keys.items() if value} | ours)
        yield "inputs:" if positional or keywords else "inputs: []"
        yield from (f"  - {{{_pair('argument', name)}}}" for name in positional)
        yield from (f"  - {{{_pair('argument', name)}, keyword: true}}" for name in keywords)
        yield "impls:"
        for name, impl in impls.items():
            is_long = isinstance(impl, dict) and len(impl) > 1
            yield from [f"  {name}:", *_lines(impl, "    ")] if is_long else _lines({name: impl}, "  ")  # type: ignore[arg-type]
        signature = ", ".join([*positional, *["*"] * bool(keywords), *keywords])
        yield f"  # mine: my_kernels.{operator.op}  # is called as f({signature})"

    def _python_file(self, operator: StepOperator) -> Iterator[str]:
        yield f'"""The `{BASELINE}` impl of op/{operator.op}.yaml."""\n'
        if folders := [os.path.relpath(folder, self.path) for folder in operator.callee.folders]:
            yield "import sys\nfrom pathlib import Path\n"
            yield f"sys.path += [str((Path(__file__).parent / folder).resolve()) for folder in {folders}]\n"
        yield operator.callee.code.rstrip()

    def _put(self, name: str, lines: Iterator[str]) -> None:
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def argument_names(operator: StepOperator) -> list[str]:
    """In the order of the op's inputs."""
    return [name for names in _arguments(operator) for name in names]


def _arguments(operator: StepOperator) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The positional ones and the keywords, without those that every call left to their defaults."""
    callee = operator.callee
    count = max(
        (place for place, name in enumerate(callee.positional, 1) if name in operator.given), default=0
    )
    return callee.positional[:count], tuple(name for name in callee.keywords if name in operator.given)


def _module(operator: StepOperator) -> str:
    return f"captured_{operator.op}"


def _shape_file(operator: StepOperator) -> Iterator[str]:
    unused = {*operator.callee.positional, *operator.callee.keywords}.difference(argument_names(operator))
    shapes = [
        {name: _tidied(value, operator) for name, value in case.fields.items() if name not in unused}
        for case in operator.cases
    ]
    shared = {
        name: value
        for name, value in shapes[0].items()
        if not any(inputs.tensors(value)) and all(repr(one.get(name, ...)) == repr(value) for one in shapes)
    }
    yield from _lines(shared)
    yield "cases:"
    for case, shape in zip(operator.cases, shapes, strict=True):
        yield f"  - {COUNT}: {case.count}"
        own = {name: value for name, value in shape.items() if name not in shared}
        yield from _lines({PROFILED: round(case.us, 1)} | own, "    ")


def _tidied(value: Any, operator: StepOperator) -> Any:
    """A tensor in the op's dtype follows the case's. Only a backward pass needs gradients."""
    if isinstance(value, list):
        return [_tidied(inner, operator) for inner in value]
    if not isinstance(value, dict):
        return value.replace("${", "\\${") if isinstance(value, str) else value
    needless = ("dtype", operator.callee.dtype), ("requires_grad", not operator.callee.backward)
    return {key: inner for key, inner in value.items() if (key, inner) not in needless}


def _lines(keys: Config, indent: str = "") -> Iterator[str]:
    return (indent + _pair(key, value) for key, value in keys.items())


def _pair(key: str, value: Any) -> str:
    return yaml.safe_dump({key: value}, default_flow_style=True, sort_keys=False, width=math.inf).strip()[
        1:-1
    ]
