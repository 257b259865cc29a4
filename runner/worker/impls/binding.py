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
Parameters = dict[str, torch.Tensor]  # a function's own tensors that require a gradient


def bind(call: Call, case: OpCase, args: tuple[Any, ...], backward: Parameters | None = None) -> Work:
    """Runs `setup` if there is one. Unless `backward` is None, the work returns the gradients too."""
    case = dataclasses.replace(case, params=case.fill(call.params))
    function, given, keywords = find(call.function), args, case.fill(call.kwargs) | case.params
    if call.setup:
        if _accepts(function, case, *args, **keywords):
            function, keywords = function(case, *args, **keywords), {}
        else:
            function = function(case, *args)
        if not callable(function):
            returned = type(function).__name__
            raise TypeError(f"the setup {name_of(call.function)} must return a callable, not {returned}")
        given = args if _wants_arguments(function) else ()
    if call.compile is not None:
        options: dict[str, Any] = {"dynamic": False} | call.compile
        function = torch.compile(function, **options)
    work = functools.partial(function, *given, **keywords)
    return work if backward is None else _with_gradients(work, args, backward, case)


def _accepts(function: Callable[..., Any], *args: Any, **keywords: Any) -> bool:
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


def _with_gradients(work: Work, args: tuple[Any, ...], parameters: Parameters, case: OpCase) -> Work:
    leaves, upstream = [*_differentiable(args), *parameters.values()], list[torch.Tensor]()
    count = len(leaves) - len(parameters)
    require_gradient(tuple(leaves))

    def named(result: Any, gradients: Any) -> dict[str, Any]:
        own = {"parameters": dict(zip(parameters, gradients[count:], strict=True))} if parameters else {}
        return {"result": result, "gradients": list(gradients[:count]), **own}

    def forward_and_backward() -> dict[str, Any]:
        result = work()
        outputs = (
            [result] if isinstance(result, torch.Tensor) and result.requires_grad else _differentiable(result)
        )
        if not outputs:
            return named(result, [None] * len(leaves))
        if not upstream:
            # bfloat16's values in this range are exact in every float format, so all impls get the same.
            random = torch.Generator(case.device).manual_seed(case.seed + 1)
            for output in outputs:
                drawn = torch.randn(output.shape, generator=random, device=case.device)
                upstream.append(drawn.bfloat16().half().to(output.device, output.dtype))
        return named(result, torch.autograd.grad(outputs, leaves, upstream, allow_unused=True))

    return forward_and_backward
