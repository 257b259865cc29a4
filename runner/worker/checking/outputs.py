"""The leaves of a result, by name."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from runner.worker import torch_private

PARAMETER = "gradient of "


def of_call(result: Any, backward: bool, written: dict[int, Any]) -> dict[str, Any]:
    """`written` has the arguments that are part of the result, by position."""
    if backward:
        gradients = {f"gradient {i}": gradient for i, gradient in enumerate(result["gradients"])}
        gradients |= {PARAMETER + name: gradient for name, gradient in result.get("parameters", {}).items()}
        found = named(result["result"], "output") | {name: _plain(one) for name, one in gradients.items()}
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


def named(value: Any, name: str) -> dict[str, Any]:
    """The leaves of a nested result. A list, a tuple and a named tuple of the same leaves are alike."""
    if isinstance(value, torch.nn.Module):
        value = dict((*value.named_parameters(), *value.named_buffers()))
    if isinstance(value, dict):
        return {k: v for key, inner in value.items() for k, v in named(inner, f"{name} {key}").items()}
    if isinstance(value, list | tuple):
        return named(value[0], name) if len(value) == 1 else named(dict(enumerate(value)), name)
    return (_is_object(value) and dict(_tensors_within(value, name, set()))) or {name: _plain(value)}


def poison_output(result: Any) -> None:
    """Overwrites a checked result, so that whoever returns this memory next must really write it.

    Zeros stay: a buffer may have been given them once and for all.
    """
    for leaf in torch_private.tree_leaves(result):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            with contextlib.suppress(RuntimeError, TypeError, ValueError), torch.inference_mode():
                tensor = torch.as_tensor(leaf).detach()
                for axis, stride in enumerate(tensor.stride()):
                    if stride == 0:  # expanded: torch refuses to write one element many times
                        tensor = tensor.narrow(axis, 0, min(tensor.size(axis), 1))
                tensor.masked_fill_(tensor != 0, torch.nan if tensor.is_floating_point() else 0)


def _is_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not (
        isinstance(value, torch.Tensor | ModuleType) or callable(value)
    )


def _tensors_within(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """An object, such as a model's cache, is judged by its tensors."""
    if isinstance(value, torch.Tensor):
        yield name, _plain(value)
    elif id(value) not in seen:
        seen.add(id(value))
        inner = vars(value) if _is_object(value) else value
        for key in (
            inner if isinstance(inner, dict) else range(len(inner)) if isinstance(inner, list | tuple) else ()
        ):
            yield from _tensors_within(inner[key], f"{name} {key}", seen)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic | numbers.Number):
        leaf = torch.from_numpy(np.array(leaf))
    if isinstance(leaf, torch.Tensor):
        leaf = (
            leaf.to_padded_tensor(0) if leaf.is_nested else leaf.dequantize() if leaf.is_quantized else leaf
        )
        return (
            leaf.detach()
            if type(leaf) is torch.Tensor and leaf.layout is torch.strided
            else leaf.to_dense().detach()
        )
    return leaf
