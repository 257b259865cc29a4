"""A SOL-ExecBench problem: a folder with a definition and its workloads."""

import contextlib
from pathlib import Path

from runner.config.schema import Config
from runner.core import sol_format
from runner.core.errors import UsageError
from runner.core.sol_format import DEFINITION

__all__ = ["DEFINITION", "candidate", "op"]

_WORKER = "runner.worker.problems.sol_execbench"
_DTYPES = {"bfloat16": "bfloat16", "float16": "half", "float32": "float", "float64": "double"}


def op(folder: Path) -> Config:
    """A case for each workload."""
    definition, workloads = sol_format.read_problem(folder)
    operands = [
        one for one in (*definition.inputs.values(), *definition.outputs.values()) if one.shape is not None
    ]
    dtype = next(
        (name for format, name in _DTYPES.items() if format in [one.dtype for one in operands]), "float"
    )
    variables = [name for name, axis in definition.axes.items() if axis.type == "var"]
    cases = [{name: workload.axes[name] for name in variables} for workload in workloads]
    if any(one.inputs != workloads[0].inputs for one in workloads):
        cases = [case | {"workload": number} for number, case in enumerate(cases)]
    # The problem made these itself, or took them from a model, because random values would not do.
    fixed = [
        position
        for position, name in enumerate(definition.inputs)
        if any(workload.inputs[name].type in ("custom", "safetensors") for workload in workloads)
    ]
    return {
        "dtypes": [dtype],
        "needs": {"dtypes": [dtype]},
        "shapes": {"cases": cases},
        "inputs": f"{_WORKER}.inputs",
        "fixed": fixed,
        "float64": False,  # its reference casts to the dtypes that it expects
        "impl": {"setup": f"{_WORKER}.baseline"},
    }


def candidate(path: Path) -> Config:
    keys: Config = {"setup": f"{_WORKER}.candidate", "kwargs": {"file": str(path)}}
    with contextlib.suppress(UsageError):  # its row will say what is wrong with it
        if path.suffix != ".py" and set(sol_format.read_solution(path).spec.languages) - {
            "pytorch",
            "python",
        }:
            keys["needs"] = {"devices": ["cuda"]}
    return keys
