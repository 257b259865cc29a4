"""A KernelBench problem: a Python file with `Model`, `get_inputs` and `get_init_inputs`."""

from pathlib import Path

from runner.config.schema import Config
from runner.core import problem_source
from runner.core.errors import UsageError

_WORKER = "runner.worker.problems.kernelbench"
_NAMES = ("Model", "get_inputs", "get_init_inputs")


def op(path: Path) -> Config:
    """The file is read here, and run only in a worker."""
    try:
        tree = problem_source.parse(path)
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Python: {error}") from None
    if lacking := [name for name in _NAMES if name not in problem_source.defined_names(tree)]:
        raise UsageError(f"{path} is not a KernelBench problem: it does not define {', '.join(lacking)}")
    fields = problem_source.sizes(tree)
    return {"fields": fields, "inputs": f"{_WORKER}.inputs", "impl": {"call": f"{_WORKER}.forward"}}


def candidate(path: Path) -> Config:
    return {"setup": f"{_WORKER}.candidate", "kwargs": {"file": str(path)}}
