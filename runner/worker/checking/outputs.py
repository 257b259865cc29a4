"""The leaves of a result, by name."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from runner.worker import torch_private
from runner.worker.arguments import is_dense, tensor_of, unexpanded

PARAMETER = "gradient of "
# The packages whose subclasses of tensors are all ways to store values.
KNOWN_FORMATS = ("torch", "torchao", "xformers", "ops")


def of_call(result: Any, backward: bool, written: dict[int, Any]) -> dict[str, Any]:
    """`written` has the arguments that are part of the result, by position."""
    if backward:
        gradients = {f"gradient {i}": gradient for i, gradient in enumerate(result["gradients"])}
        gradients |= {PARAMETER + name: gradient for name, gradient in result.get("parameters", {}).items()}
        found = named(result["result"], "output") | {name: plain(one) for name, one in gradients.items()}
    else:
        found = named(result, "output")
    return found | named(written, "argument")


def picked(values: Any, positions: Sequence[int]) -> Any:
    return values[positions[0]] if len(positions) == 1 else [values[position] for position in positions]


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def count_not_finite(outputs: dict[str, Any]) -> int:
    floats = (one for one in outputs.values() if isinstance(one, torch.Tensor) and one.is_floating_point())
    wide = (one if one.element_size() > 1 else one.float() for one in floats)
    # A sum shows that there are none, without a tensor of flags.
    return sum(
        int((~one.isfinite()).sum()) for one in wide if not math.isfinite(one.sum(dtype=torch.float32))
    )


def has_nothing_finite(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and 0 < output.numel() == count_not_finite({"": output})


def named(value: Any, name: str) -> dict[str, Any]:
    """The leaves of a nested result. A list, a tuple and a named tuple of the same leaves are alike."""
    return {key: plain(leaf) for key, leaf in _leaves(value, name)}


def plain_tensors(result: Any) -> list[torch.Tensor]:
    """The tensors and arrays that are there to be read, without running any code of the impl's."""
    return [tensor_of(leaf) for _, leaf in _leaves(result, "") if is_dense(leaf)]


def lazy_leaves(result: Any, formats: Sequence[str]) -> list[torch.Tensor]:
    """A subclass may do its work only when it is read, unless it is known to be a way to store values."""
    known = tuple(f"{name}." for name in (*KNOWN_FORMATS, *formats))
    tensors = (leaf for _, leaf in _leaves(result, "") if isinstance(leaf, torch.Tensor) and _has_hooks(leaf))
    return [
        one for one in tensors if not f"{type(one).__module__}.{type(one).__qualname__}.".startswith(known)
    ]


def poison_output(result: Any) -> None:
    """Overwrites a checked result, so that whoever returns this memory next must really write it.

    Zeros stay: a buffer may have been given them once and for all.
    """
    for leaf in torch_private.tree_leaves(result):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            with contextlib.suppress(RuntimeError, TypeError, ValueError), torch.inference_mode():
                tensor = unexpanded(tensor_of(leaf).detach())  # torch will not write one element twice
                tensor.masked_fill_(tensor != 0, torch.nan if tensor.is_floating_point() else 0)


def _has_hooks(tensor: torch.Tensor) -> bool:
    """Whether its class has its own way to give its values."""
    own = itertools.takewhile(lambda kind: kind is not torch.Tensor, type(tensor).__mro__)
    return any(vars(kind).keys() & {"__torch_function__", "__torch_dispatch__", "to_dense"} for kind in own)


def _is_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not (
        isinstance(value, torch.Tensor | ModuleType) or callable(value)
    )


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        value = dict((*value.named_parameters(), *value.named_buffers()))
    if isinstance(value, dict | list | tuple):
        items = _items(value)
        for key, inner in items:
            yield from _leaves(inner, f"{name} {key}" if isinstance(value, dict) or len(items) > 1 else name)
    else:
        yield from (_is_object(value) and list(_tensors_within(value, name, set()))) or [(name, value)]


def _items(value: Any) -> list[tuple[Any, Any]]:
    """What a container holds. A subclass's own methods could work it out only now."""
    if isinstance(value, dict):
        return list(dict.items(value))
    kinds = [kind for kind in (list, tuple) if isinstance(value, kind)]
    return list(enumerate(kinds[0].__iter__(value))) if kinds else []


def _tensors_within(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """An object, such as a model's cache, is judged by its tensors."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif id(value) not in seen:
        seen.add(id(value))
        for key, inner in _items(vars(value) if _is_object(value) else value):
            yield from _tensors_within(inner, f"{name} {key}", seen)


def plain(leaf: Any) -> Any:
    """An array, a number or a tensor of any kind as an ordinary tensor."""
    if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        return torch.from_numpy(np.array(leaf))
    if isinstance(leaf, torch.Tensor) and type(leaf) is not torch.Tensor and not _has_hooks(leaf):
        leaf = torch.Tensor.as_subclass(leaf, torch.Tensor)
    if isinstance(leaf, torch.Tensor) and not is_dense(leaf):
        if type(leaf).__module__.partition(".")[0] == "torch":  # another's may work at each question
            leaf = (
                leaf.to_padded_tensor(0)
                if leaf.is_nested
                else leaf.dequantize()
                if leaf.is_quantized
                else leaf
            )
        if not is_dense(leaf := leaf.to_dense()):
            subclass, leaf = leaf, torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device)
            leaf.copy_(subclass.detach())
    return torch.Tensor.detach(leaf) if isinstance(leaf, torch.Tensor) else leaf
