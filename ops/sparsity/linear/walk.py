"""Finds a model's layers, and converts all of them or none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ops.backend.runtime.torch_private import children_of
from ops.sparsity.linear.stored import Unconvertible
from ops.sparsity.linear.weight import SparseWeight

Filter = Callable[[nn.Module, str], bool]


class Match(NamedTuple):
    module: nn.Module
    name: str  # dotted, and empty for the model itself
    parent: nn.Module | None


def is_dense_linear(module: nn.Module, name: str) -> bool:
    """Attention reads its output projection's weight directly, so that one is left."""
    return (
        isinstance(module, nn.Linear)
        and not isinstance(module, NonDynamicallyQuantizableLinear)
        and not isinstance(module.weight, SparseWeight)
    )


def matches(model: nn.Module, filter_fn: Filter | None) -> list[Match]:
    """Depth first, parents first, and never inside a match. A shared module stands once for each place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(
            f"filter_fn must be a function of a module and its name, not {type(filter_fn).__name__}"
        )

    def under(match: Match) -> Iterator[Match]:
        if (filter_fn or is_dense_linear)(match.module, match.name):
            yield match
            return
        for name, child in children_of(match.module).items():
            if child is not None:
                yield from under(Match(child, f"{match.name}.{name}" if match.name else name, match.module))

    return list(under(Match(model, "", None)))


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
