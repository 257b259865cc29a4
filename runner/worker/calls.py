"""From a dotted path and a case's arguments to something that can be called with nothing."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from runner.errors import UsageError, describe, suggest
from runner.spec import Call
from runner.worker import arguments
from runner.worker.case import Case

Work = Callable[[], Any]

# Each value of `params` compiles the same function again, and past the limit torch falls back to eager.
_RECOMPILES = 1024


@functools.cache
def find(path: str) -> Any:
    """The function that `path` names."""
    first, *rest = path.split(".")
    try:
        found, reached = importlib.import_module(first), first
        for name in rest:
            if not hasattr(found, name):
                if not (hasattr(found, "__path__") and importlib.util.find_spec(f"{reached}.{name}")):
                    public = [known for known in dir(found) if not known.startswith("_")]
                    raise UsageError(
                        f"cannot import {path}: {reached} has no '{name}'{suggest(name, public)}"
                    )
                importlib.import_module(f"{reached}.{name}")
            found, reached = getattr(found, name), f"{reached}.{name}"
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {path}: {describe(error)}") from None
    if not callable(found):
        raise UsageError(f"{path} is a {type(found).__name__}, not a function")
    return found


def bind(call: Call, case: Case, args: tuple[Any, ...], backward: bool) -> Work:
    """Runs `setup` if there is one. With `backward`, the work returns its result and the gradients."""
    case = dataclasses.replace(case, params=case.fill(call.params))
    function, given, keywords = find(call.path), args, case.fill(call.kwargs) | case.params
    if call.setup:
        if _accepts(function, case, *args, **keywords):
            function, keywords = function(case, *args, **keywords), {}
        else:
            function = function(case, *args)
        if not callable(function):
            raise TypeError(f"the setup {call.path} must return a callable, not {type(function).__name__}")
        given = args if _wants_arguments(function) else ()
    if call.compile is not None:
        options: dict[str, Any] = {"dynamic": False} | call.compile
        function = torch.compile(function, **options)
        torch._dynamo.config.recompile_limit = _RECOMPILES
    work = functools.partial(function, *given, **keywords)
    return _with_gradients(work, args, case) if backward else work


def forget_compiled() -> None:
    """Otherwise `torch.compile` goes dynamic at the second shape, and eager at the ninth."""
    if (dynamo := sys.modules.get("torch._dynamo.convert_frame")) and dynamo.input_codes.seen:
        torch.compiler.reset()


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


def _with_gradients(work: Work, args: tuple[Any, ...], case: Case) -> Work:
    def differentiable(values: Any) -> list[torch.Tensor]:
        return [
            leaf for leaf in arguments.leaves(values) if isinstance(leaf, torch.Tensor) and leaf.requires_grad
        ]

    leaves, upstream = differentiable(args), list[torch.Tensor]()
    if not leaves:
        raise ValueError("`backward` needs an input that requires a gradient")

    def forward_and_backward() -> dict[str, Any]:
        result = work()
        outputs = (
            [result] if isinstance(result, torch.Tensor) and result.requires_grad else differentiable(result)
        )
        if not outputs:
            return {"result": result, "gradients": [None] * len(leaves)}
        if not upstream:
            # bfloat16's values in this range are exact in every float format, so all impls get the same.
            random = torch.Generator(case.device).manual_seed(case.seed + 1)
            for output in outputs:
                drawn = torch.randn(output.shape, generator=random, device=case.device)
                upstream.append(drawn.bfloat16().half().to(output.device, output.dtype))
        gradients = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
        return {"result": result, "gradients": list(gradients)}

    return forward_and_backward
