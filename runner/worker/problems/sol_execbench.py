"""A SOL-ExecBench problem's arguments are its inputs, in the order of its definition."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from runner.core import sol_format
from runner.core.sol_format import Definition, Operand, Solution, Source
from runner.worker.inputs import to_dtype
from runner.worker.op_case import OpCase
from runner.worker.problems import loading

# The format does not say what a random integer is. These are valid as int8, and as indices into most tables.
MOST_INTEGER = 128


def inputs(case: OpCase) -> tuple[Any, ...]:
    definition, workloads = _problem(case)
    sources, sizes = workloads[case.shape.get("workload", 0)].inputs, definition.sizes(case.shape)
    made = {name: source.value for name, source in sources.items() if source.type == "scalar"}
    if any(source.type == "custom" for source in sources.values()):
        generate = getattr(_reference_module(definition), definition.custom_inputs_entrypoint or "")
        custom = generate(sizes | made, case.device)
        made |= {name: custom[name] for name, source in sources.items() if source.type == "custom"}
    return tuple(
        made[name] if name in made else _input(operand, sources[name], sizes, case)
        for name, operand in definition.inputs.items()
    )


def baseline(case: OpCase, *given: Any) -> Callable[..., Any]:
    definition = _problem(case)[0]
    return _returning_outputs(_reference_module(definition).run, definition, case, given)


def candidate(case: OpCase, *given: Any, file: str) -> Callable[..., Any]:
    """A solution's JSON, or a Python file with a function `run`."""
    definition = _problem(case)[0]
    if file.endswith(".py"):
        return _returning_outputs(loading.module_of(Path(file)).run, definition, case, given)
    solution = sol_format.read_solution(Path(file))
    function = _entry_point(solution.model_dump_json())
    return _returning_outputs(function, definition, case, given, solution.spec.destination_passing_style)


def _returning_outputs(
    function: Callable[..., Any], definition: Definition, case: OpCase, given: Any, writes: bool | None = None
) -> Callable[..., Any]:
    """A function that `writes` takes its outputs as further arguments. By default its signature says."""
    if writes is None:
        parameters = inspect.signature(function).parameters.values()
        writes = sum(
            one.kind <= one.POSITIONAL_OR_KEYWORD and one.default is one.empty for one in parameters
        ) > len(given)
    if not writes:
        return lambda *given: function(*given)
    sizes = definition.sizes(case.shape)
    outputs = [_empty(operand, sizes, case.device) for operand in definition.outputs.values()]
    for output in outputs:  # what it leaves unwritten must show
        output.view(-1).view(torch.uint8).fill_(0xFF if output.dtype != torch.bool else 1)

    def call(*given: Any) -> list[Tensor]:
        function(*given, *outputs)
        return outputs

    return call


def _input(operand: Operand, source: Source, sizes: dict[str, int], case: OpCase) -> Any:
    dtype = getattr(torch, operand.dtype)
    if source.type == "safetensors":
        from safetensors import safe_open

        assert case.problem
        folders = (Path(case.problem), *Path(case.problem).parents)  # a data set keeps its blobs at its root
        path = next((one / source.path for one in folders if (one / source.path).is_file()), source.path)
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(source.tensor_key).to(case.device, copy=True)
    else:
        tensor = _empty(operand, sizes, case.device, torch.float32 if dtype.is_floating_point else dtype)
        tensor = (
            tensor.normal_()
            if dtype.is_floating_point
            else tensor.random_(2 if dtype == torch.bool else MOST_INTEGER)
        )
    return to_dtype(tensor, dtype) if operand.shape is not None else tensor.item()


def _empty(operand: Operand, sizes: dict[str, int], device: torch.device, dtype: Any = None) -> Tensor:
    shape = [sizes[axis] if axis in sizes else int(axis) for axis in operand.shape or ()]
    return torch.empty(shape, dtype=dtype or getattr(torch, operand.dtype), device=device)


def _problem(case: OpCase) -> tuple[Definition, list[sol_format.Workload]]:
    assert case.problem
    return sol_format.read_problem(Path(case.problem))


def _reference_module(definition: Definition) -> ModuleType:
    return loading.module_of(
        loading.write(loading.folder_for(definition.reference) / "reference.py", definition.reference)
    )


@loading.once
def _entry_point(text: str) -> Any:
    solution, folder = Solution.model_validate_json(text), loading.folder_for(text)
    files = [loading.write(folder / "sources" / source.path, source.content) for source in solution.sources]
    file, _, name = solution.spec.entry_point.rpartition("::")
    if set(solution.spec.languages) <= sol_format.PYTHON:
        return getattr(loading.module_of(folder / "sources" / file), name)

    from torch.utils import cpp_extension

    options = solution.spec.compile_options or sol_format.CompileOptions()
    compiled = [str(one) for one in files if one.suffix in (".c", ".cc", ".cpp", ".cu")]
    stubs = f"-L{cpp_extension.CUDA_HOME}/lib64/stubs"  # the linker finds libcuda there
    with loading.apart(folder, folder):
        module = cpp_extension.load(
            f"solution_{folder.name}", compiled, options.cflags, options.cuda_cflags,
            extra_ldflags=[stubs, *options.ld_flags], extra_include_paths=[str(folder / "sources")],
            with_cuda=True,
        )  # fmt: skip
    return getattr(module, name)
