"""A KernelBench problem's arguments are its `Model` and then its inputs."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from runner.core import problem_source
from runner.worker import randomness, torch_private
from runner.worker.op_case import OpCase
from runner.worker.problems import loading


def inputs(case: OpCase) -> tuple[Any, ...]:
    problem = _module(case, case.problem)
    model = _built(problem.Model, problem, case)
    with case.device:  # drawing gigabytes on the host takes seconds
        drawn = problem.get_inputs()

    def converted(tensor: Tensor) -> Tensor:
        return tensor.detach().to(case.device, case.dtype if tensor.dtype == torch.float32 else tensor.dtype)

    return model, *torch_private.tree_map_only(Tensor, converted, list(drawn))


def forward(model: nn.Module, *given: Any) -> Any:
    return model(*given)


def candidate(case: OpCase, model: nn.Module, *given: Any, file: str) -> Callable[..., Any]:
    """Its `ModelNew` gets copies of the model's parameters, and shares its buffers, which are checked."""
    problem, module = _module(case, case.problem), _module(case, file)
    if not hasattr(module, "ModelNew"):
        raise AttributeError(f"{file} does not define ModelNew")
    new, shared = _built(module.ModelNew, problem, case), []
    parameters = dict(new.named_parameters())
    for name, source in _partners(new, model, lambda: _built(problem.Model, problem, case)).items():
        owner, attribute = new.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
        own = getattr(owner, attribute)
        if name in parameters or (own.dtype, own.is_contiguous()) != (source.dtype, True):
            own.copy_(source.reshape(own.shape))
        else:
            shared.append((owner, attribute, source.reshape(own.shape)))
            setattr(*shared[-1])

    def call(model: nn.Module, *given: Any) -> Any:
        result = new(*given)
        for owner, attribute, buffer in shared:
            if (assigned := getattr(owner, attribute)) is not buffer:  # it was updated out of place
                setattr(owner, attribute, buffer.copy_(assigned))
        return result

    return call


def _module(case: OpCase, file: str | None) -> ModuleType:
    """Only the sizes that were changed are replaced, since a candidate may use a name for something else."""
    assert case.problem
    assert file
    usual = _usual_sizes(case.problem)
    return loading.module_of(Path(file), {name: n for name, n in case.shape.items() if n != usual.get(name)})


@functools.lru_cache(maxsize=1)
def _usual_sizes(problem: str) -> dict[str, Any]:
    return problem_source.sizes(problem_source.parse(Path(problem)))


def _built(kind: Callable[..., nn.Module], problem: ModuleType, case: OpCase) -> nn.Module:
    """In training mode and without gradients, as KernelBench runs it."""
    randomness.seed(case)
    model = kind(*problem.get_init_inputs()).requires_grad_(False).to(case.device)
    return model if case.dtype == torch.float32 else model.to(case.dtype)


def _partners(new: nn.Module, model: nn.Module, pristine: Callable[[], nn.Module]) -> dict[str, Tensor]:
    """The model's tensor for each of `new`'s: the one of its name, or else the first that began alike."""
    ours, theirs = _state(new), _state(model)

    def fits(name: str, other: str) -> bool:
        return other in theirs and ours[name].squeeze().shape == theirs[other].squeeze().shape

    found = {name: name for name in ours if fits(name, name)}
    if len(found) < min(len(ours), len(theirs)):
        began = _state(pristine())

        def by_likeness(name: str) -> list[str]:
            free = [other for other in theirs if other not in found.values() and fits(name, other)]
            alike = [other for other in free if torch.equal(ours[name].flatten(), began[other].flatten())]
            return sorted(alike, key=lambda other: not name.endswith(other.rpartition(".")[2]))

        for name in [name for name in ours if name not in found]:
            if alike := by_likeness(name):
                found[name] = alike[0]
    return {name: theirs[other] for name, other in found.items()}


def _state(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))
