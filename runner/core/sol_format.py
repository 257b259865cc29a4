"""The files of NVIDIA's SOL-ExecBench: a problem's definition and workloads, and a solution."""

import json
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

import simpleeval
from pydantic import BaseModel, ValidationError

from runner.core.errors import UsageError

DEFINITION, WORKLOADS = "definition.json", "workload.jsonl"
PYTHON, CUDA_CPP = {"pytorch", "python", "triton"}, {"cuda_cpp", "cublas"}

Model = TypeVar("Model", bound=BaseModel)


class Axis(BaseModel):
    type: Literal["const", "var", "expr"]
    value: int = 0
    expression: str = ""


class Operand(BaseModel):
    shape: list[str | int] | None  # None for a Python scalar
    dtype: Literal[
        "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "int32",
        "int16", "int8", "bool",
    ]  # fmt: skip


class Definition(BaseModel):
    axes: dict[str, Axis]
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    reference: str
    custom_inputs_entrypoint: str | None = None

    def sizes(self, variables: dict[str, Any]) -> dict[str, int]:
        """Every axis, from those that vary."""
        found = {
            name: variables.get(name, axis.value) for name, axis in self.axes.items() if axis.type != "expr"
        }
        for name, axis in self.axes.items():
            if axis.type == "expr":
                found[name] = int(simpleeval.simple_eval(axis.expression, names=found, functions={}))
        return found


class Source(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: str = ""
    tensor_key: str = ""


class Workload(BaseModel):
    axes: dict[str, int]
    inputs: dict[str, Source]


class CompileOptions(BaseModel):
    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = ["-lcuda"]


class Spec(BaseModel):
    languages: list[str]
    entry_point: str
    destination_passing_style: bool = True
    binding: Literal["torch"] | None = None
    compile_options: CompileOptions | None = None


class File(BaseModel):
    path: str
    content: str


class Solution(BaseModel):
    spec: Spec
    sources: list[File]


def read_problem(folder: Path) -> tuple[Definition, list[Workload]]:
    definition = _parsed(Definition, _bytes(folder / DEFINITION), folder / DEFINITION)
    lines = enumerate(_bytes(folder / WORKLOADS).splitlines(), 1)
    workloads = {n: _parsed(Workload, line, f"{folder / WORKLOADS}:{n}") for n, line in lines if line.strip()}
    if not workloads:
        raise UsageError(f"{folder / WORKLOADS} has no workload")
    for number, workload in workloads.items():
        lacking = [
            name for name, axis in definition.axes.items() if axis.type == "var" and name not in workload.axes
        ]
        if lacking := lacking + [name for name in definition.inputs if name not in workload.inputs]:
            raise UsageError(f"{folder / WORKLOADS}:{number} lacks {', '.join(lacking)}")
    return definition, list(workloads.values())


def read_solution(path: Path) -> Solution:
    solution = _parsed(Solution, _bytes(path), path)
    if others := sorted(set(solution.spec.languages) - PYTHON - CUDA_CPP):
        supported = ", ".join(sorted(PYTHON | CUDA_CPP))
        raise UsageError(f"{path}: the language {', '.join(others)} is not supported; these are: {supported}")
    for name in (PurePosixPath(source.path) for source in solution.sources):
        if name.is_absolute() or ".." in name.parts:
            raise UsageError(f"{path}: the source {name} must lie inside the solution")
    if solution.spec.entry_point.rpartition("::")[0] not in (source.path for source in solution.sources):
        raise UsageError(f"{path}: the entry point {solution.spec.entry_point} must be SOURCE::FUNCTION")
    return solution


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def _parsed(model: type[Model], text: bytes, where: object) -> Model:
    try:
        return model.model_validate(json.loads(text))
    except ValidationError as errors:
        error = errors.errors()[0]
        key, cause = ".".join(map(str, error["loc"])), error["msg"]
        if error["type"] == "literal_error":
            cause = f"{error['input']} is not supported; these are: {error['ctx']['expected']}"
        raise UsageError(f"{where}: {key}: {cause}") from None
    except ValueError as error:
        raise UsageError(f"{where} is not JSON: {error}") from None
