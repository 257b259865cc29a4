"""From a call and a case's arguments to something that can be called with nothing."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from runner.core.case import Call, name_of
from runner.worker import arguments
from runner.worker.impls.lookup import find
from runner.worker.op_case import OpCase

Work = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Backward:
    parameters: dict[str, torch.Tensor]  # the function's own tensors that require a gradient
    only: bool  # the forward pass runs once, when the work is bound


def bind(call: Call, case: OpCase, args: tuple[Any, ...], backward: Backward | None = None) -> Work:
    """Runs `setup` if there is one. Unless `backward` is None, the work returns the gradients too."""
    case = dataclasses.replace(case, params=case.fill(call.params))
    function, given, keywords = find(call.function), args, case.fill(call.kwargs) | case.params
    if call.keywords and not call.source:
        given = args[: -len(call.keywords)]
        keywords |= dict(zip(call.keywords, args[len(given) :], strict=True))
    if call.source:
        function, keywords = function(call.source, case, args, keywords), {}
    elif call.setup:
        if _accepts(function, case, *given, **keywords):
            function, keywords = function(case, *given, **keywords), {}
        else:
            function = function(case, *given)
        if not callable(function):
            returned = type(function).__name__
            raise TypeError(f"the setup {name_of(call.function)} must return a callable, not {returned}")
        given = given if _wants_arguments(function) else ()
    if call.compile is not None:
        options: dict[str, Any] = {"dynamic": False} | call.compile
        function = torch.compile(function, **options)
    work: Work = functools.partial(function, *given, **keywords)
    if call.autocast:
        work = torch.autocast(case.device.type, getattr(torch, call.autocast))(work)
    if call.scratch:
        work = functools.partial(_without, call.scratch, work)
    vars(work)["takes"] = bool(given)
    return work if backward is None else _WithGradients(work, args, backward, case)


def takes_arguments(work: Work) -> bool:
    """Whether what `bind` returned passes the op's arguments on at each call."""
    return (
        takes_arguments(work.forward) if isinstance(work, _WithGradients) else getattr(work, "takes", False)
    )


def _without(positions: tuple[int, ...], work: Work) -> Any:
    if not isinstance(result := work(), tuple | list):
        return result
    return [output for position, output in enumerate(result) if position not in positions]


def _accepts(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **keywords)
    except (TypeError, ValueError):
        return False
    return True


def _wants_arguments(function: Callable[..., Any]) -> bool:
    """What a setup returns takes either nothing or all of the op's arguments."""
    inner = function.func if isinstance(function, functools.partial) and function.args else None
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # built into torch, and showing no signature
        return inner is None
    return any(
        (p.kind == p.VAR_POSITIONAL and inner is None)
        or (p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty)
        for p in parameters
    )


def require_gradient(args: tuple[Any, ...]) -> None:
    if not _differentiable(args):
        raise ValueError("`backward` needs an input that requires a gradient")


def _differentiable(values: Any) -> list[torch.Tensor]:
    return [
        leaf for leaf in arguments.leaves(values) if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    ]


class _WithGradients:
    def __init__(self, work: Work, args: tuple[Any, ...], backward: Backward, case: OpCase) -> None:
        self.forward, self._backward, self._case = work, backward, case
        self._leaves = [*_differentiable(args), *backward.parameters.values()]
        require_gradient(tuple(self._leaves))
        self.upstream: list[torch.Tensor] = []
        self._graph = _differentiable(work()) if backward.only else None

    def __call__(self) -> dict[str, Any]:
        result, outputs = None, self._graph
        if outputs is None:
            result = self.forward()
            is_one = isinstance(result, torch.Tensor) and result.requires_grad
            outputs = [result] if is_one else _differentiable(result)
        gradients: Any = [None] * len(self._leaves)
        if outputs:
            upstream, keep = self.upstream or self._draw_upstream(outputs), self._backward.only
            gradients = torch.autograd.grad(outputs, self._leaves, upstream, keep, allow_unused=True)
        count = len(self._leaves) - len(names := self._backward.parameters)
        own = {"parameters": dict(zip(names, gradients[count:], strict=True))} if names else {}
        return {"result": result, "gradients": list(gradients[:count]), **own}

    def _draw_upstream(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        # bfloat16's values in this range are exact in every float format, so all impls get the same.
        device = self._case.device
        random = torch.Generator(device).manual_seed(self._case.seed + 1)
        for output in outputs:
            drawn = torch.randn(output.shape, generator=random, device=device)
            self.upstream.append(drawn.bfloat16().half().to(output.device, output.dtype))
        return self.upstream
