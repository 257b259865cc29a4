"""Runs a model on all its batches at once, and stops each run where it first enters a part.

Each run is a coroutine, so the model's own code joins its parts, whatever that does. A batch runs twice: as
the dense model, and as the model whose parts so far are compressed.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from ops.backend.runtime.torch_private import tree_leaves, tree_map
from ops.sparsity.linear.walk import is_linear

# A module with more layers than this is taken apart.
MOST_LAYERS = 16

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Calls(NamedTuple):
    """What one batch gives a part, in the dense model and in the compressed one."""

    dense: Arguments
    sparse: Arguments
    real: Tensor | None  # which of the batch's tokens are no padding, if some are


# Given a part and its calls, it yields each batch's two results.
Compress = Callable[[nn.Module, Sequence[Calls]], Iterator[tuple[Any, Any]]]


def parts_of(module: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    """The largest modules that hold some of `layers`, but no stack of blocks."""
    if not any(inner in layers for inner in module.modules()):
        return []
    is_callable = type(module).forward is not nn.Module.forward
    is_small = _count_linear(module) <= MOST_LAYERS and not any(map(_is_stack, module.modules()))
    if module in layers or (is_callable and is_small):
        return [module]
    return list(dict.fromkeys(part for child in module.children() for part in parts_of(child, layers)))


def run(model: nn.Module, batches: Any, parts: Sequence[nn.Module], compress: Compress) -> None:
    main, device = getcurrent(), next(model.parameters()).device
    signature, real = inspect.signature(model.forward), dict[greenlet, Tensor | None]()

    def wait(part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return main.switch((part, (args, kwargs)))

    def call(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            model(*args, **kwargs)
        except Exception as error:
            error.add_note(f"This happened in calibration batch {number}.")
            raise

    with _for_inference(model), torch.autocast(device.type, enabled=False), contextlib.ExitStack() as stack:
        stops = {part: stack.enter_context(contextlib.ExitStack()) for part in parts}
        for module, stop in stops.items():
            stop.enter_context(replacing_forward(module, functools.partial(wait, module)))
        runs, at = list[greenlet](), dict[greenlet, Any]()  # each batch's dense run, and then its other
        stack.callback(lambda: [one.throw() for one in runs])
        for number, batch in enumerate(_checked(batches)):
            for args, kwargs in (_arguments(batch, device) for _ in range(2)):
                sizes = [leaf.numel() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
                if sizes and not any(sizes):
                    continue
                if (tokens := _real_tokens(signature, args, kwargs)) is None or tokens.any():
                    runs.append(one := greenlet(call))
                    real[one] = tokens
                    at[one] = one.switch(number, args, kwargs)
        if not runs:
            raise ValueError("calibration has no batches, or only empty ones")

        while stops and (part := next((place[0] for place in at.values() if place), None)) is not None:
            stops.pop(part).close()
            pairs = [
                [one for one in pair if at[one] and at[one][0] is part]
                for pair in zip(runs[::2], runs[1::2], strict=True)
            ]
            pairs = list(filter(None, pairs))  # a router may have sent only one of the two here
            results = compress(
                part, [Calls(at[pair[0]][1], at[pair[-1]][1], real[pair[0]]) for pair in pairs]
            )
            for pair, both in zip(pairs, results, strict=True) if stops else ():
                for one in pair:
                    at[one] = one.switch(both[runs.index(one) % 2])


@contextlib.contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = {name: value for name, value in vars(module).items() if name == "forward"}
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update(before)


def _count_linear(module: nn.Module) -> int:
    return sum(map(is_linear, module.modules()))


def _is_stack(module: nn.Module) -> bool:
    blocks = [type(child) for child in module.children() if not is_linear(child) and _count_linear(child)]
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(set(blocks)) < len(blocks)


def _real_tokens(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    try:
        named = kwargs | signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(
            f"a calibration batch must hold the model's arguments and no labels: {error}"
        ) from None
    mask = named.get("attention_mask")
    return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all() else None


def _checked(batches: Any) -> Iterable[Any]:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"calibration must be a list of batches, not a {type(batches).__name__}: write [batch]"
        )
    return batches


def _arguments(batch: Any, device: torch.device) -> Arguments:
    """Copies, since a model may write its inputs."""
    if not isinstance(batch, Tensor | tuple | list | Mapping):
        raise TypeError(
            f"a calibration batch must be a tensor, a tuple or a dict, not a {type(batch).__name__}"
        )
    given = (
        ((), dict(batch))
        if isinstance(batch, Mapping)
        else ((batch,) if isinstance(batch, Tensor) else tuple(batch), {})
    )
    moved: Arguments = tree_map(
        lambda one: one.detach().to(device, copy=True) if isinstance(one, Tensor) else one, given
    )
    return moved


@contextlib.contextmanager
def _for_inference(model: nn.Module) -> Iterator[None]:
    """Without dropout, a cache of keys, or attention's fast path, which reads the layers' weights itself."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            if getattr(config := vars(module).get("config"), "use_cache", False):
                stack.callback(setattr, config, "use_cache", True)
                setattr(config, "use_cache", False)  # noqa: B010
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield
