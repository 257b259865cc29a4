"""Finds a model's layers, and converts all of them or none."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ops.backend.runtime.torch_private import children_of, parameters_of
from ops.sparsity.linear.stored import Unconvertible
from ops.sparsity.linear.weight import SparseWeight
from ops.sparsity.matrix import DTYPES

Filter = Callable[[nn.Module, str], bool]
Users = dict[Hashable, dict[nn.Module, str]]


class Match(NamedTuple):
    module: nn.Module
    name: str  # dotted, and empty for the model itself
    parent: nn.Module | None


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`, a linear layer whose weight has a column for each output."""
    return any(
        one.__name__ == "Conv1D" and one.__module__.startswith("transformers.")
        for one in type(module).__mro__
    )


def memory_of(tensor: Any) -> Hashable:
    """What tied weights share."""
    has_memory = (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
    )
    return (tensor.device, tensor.data_ptr()) if has_memory and tensor.numel() else id(tensor)


def users(model: nn.Module) -> Users:
    """For the memory of each parameter, the modules that have it, with their names."""
    found: Users = {}
    for name, module in model.named_modules():
        for tensor in filter(lambda one: one is not None, parameters_of(module).values()):
            found.setdefault(memory_of(tensor), {})[module] = name
    return found


def why_left(layer: nn.Module, users: Users) -> str | None:
    """Why a linear layer is not converted by default."""
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "attention reads its weight directly"
    if isinstance(weight := parameters_of(layer).get("weight"), SparseWeight):
        return "it has already been converted"
    others = (name for user, name in users.get(memory_of(weight), {}).items() if not is_linear(user))
    return next((f"its weight is tied to '{name}'" for name in others), None)


def matrix_of(module: nn.Module) -> Tensor:
    """Its weight, with a row for each output. That is a view, unless the layer has been converted."""
    if not is_linear(module):
        raise Unconvertible(f"it is a {type(module).__name__}, not an nn.Linear: narrow filter_fn")
    if (weight := parameters_of(module).get("weight")) is None:
        raise Unconvertible("its weight is computed at each call: remove its parametrisation or pruning hook")
    if nn.parameter.is_lazy(weight) or weight.is_meta:
        raise Unconvertible("its weight has no values yet")
    if weight.dtype not in DTYPES:
        raise Unconvertible(f"its weight is {weight.dtype}, not half, bfloat16 or float")
    if type(weight) not in (nn.Parameter, SparseWeight) or weight.layout is not torch.strided:
        raise Unconvertible(
            f"its weight is a {type(weight).__name__} in {weight.layout}, not a plain parameter"
        )
    return weight.detach().to_dense().t() if is_transposed(module) else weight.detach().to_dense()


def by_weight(found: Iterable[Match]) -> dict[Hashable, list[Match]]:
    groups: dict[Hashable, list[Match]] = {}
    for match in found:
        weight = parameters_of(match.module).get("weight")
        groups.setdefault((id(weight), is_transposed(match.module)), []).append(match)
    return groups


def matches(model: nn.Module, filter_fn: Filter | None) -> list[Match]:
    """Depth first, parents first, and never inside a match. A shared module stands once for each place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(
            f"filter_fn must be a function of a module and its name, not {type(filter_fn).__name__}"
        )

    known = users(model)
    is_wanted = filter_fn or (lambda module, name: is_linear(module) and not why_left(module, known))
    return list(_under(Match(model, "", None), is_wanted))


def _under(match: Match, is_wanted: Filter) -> Iterator[Match]:
    if is_wanted(match.module, match.name):
        yield match
        return
    for name, child in children_of(match.module).items():
        if child is not None:
            yield from _under(Match(child, f"{match.name}.{name}".removeprefix("."), match.module), is_wanted)


@contextlib.contextmanager
def naming(match: Match) -> Iterator[None]:
    layer = f"the layer '{match.name}'" if match.name else "the model itself"
    try:
        yield
    except Unconvertible as error:
        raise ValueError(f"{layer} cannot be made sparse: {error}") from None
    except Exception as error:
        error.add_note(f"This happened at {layer}.")
        raise


@contextlib.contextmanager
def undone_on_failure(model: nn.Module) -> Iterator[None]:
    """Puts back every module's class, attributes, parameters, buffers, children and hooks."""
    modules = [(module, type(module)) for module in model.modules()]
    tables = [vars(module) for module, _ in modules]
    tables += [value for table in list(tables) for value in table.values() if isinstance(value, dict)]
    before = [dict(table) for table in tables]
    try:
        yield
    except BaseException:
        for module, kind in modules:
            object.__setattr__(module, "__class__", kind)
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)
        raise
