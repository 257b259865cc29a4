"""The tensors that a Python caller hands over, and what they say of the case."""

import contextlib
import copy
import functools
import inspect
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from runner.config.catalog import Catalog
from runner.worker import torch_private
from runner.worker.arguments import Arguments, is_dense, leaves, tensor_of
from runner.worker.inputs import FRESH_SCALE
from runner.worker.op_case import OpCase

MOST_SIZES = 4  # of the tensors within one argument, for the row's shape


@dataclass(frozen=True, eq=False)
class GivenArguments:
    """An op's `inputs` function that returns copies, so that no impl can reach the caller's own."""

    values: tuple[Any, ...]
    seed: int  # under any other, the floats are scaled
    casts: bool  # to the case's dtype
    moves: bool  # to the case's device
    fixed: tuple[int, ...]  # the positions that are never scaled

    def __call__(self, case: OpCase) -> tuple[Any, ...]:
        memo: dict[int, Any] = {}  # keeps two views of one storage so
        copies: dict[int, Any] = {}

        def copied(leaf: Any) -> Any:
            if id(leaf) not in copies:
                copies[id(leaf)] = self._converted(_copy(leaf, memo), case)
            return copies[id(leaf)]

        values: tuple[Any, ...] = torch_private.tree_map(copied, self.values)
        if case.seed != self.seed:
            Arguments(tuple(one for place, one in enumerate(values) if place not in self.fixed)).scale_floats(
                FRESH_SCALE
            )
        return values

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickling would give each view a storage of its own.
        torch.save(self.values, saved := io.BytesIO(), pickle_module=cloudpickle)
        return _loaded, (saved.getvalue(), self.seed, self.casts, self.moves, self.fixed)

    def _converted(self, leaf: Any, case: OpCase) -> Any:
        device, dtype = case.device if self.moves else None, case.dtype if self.casts else None
        if not (device or dtype):
            return leaf
        if isinstance(leaf, Tensor):
            converted = leaf.to(device, dtype if leaf.is_floating_point() else None)
            return converted.detach().requires_grad_(leaf.requires_grad)
        return leaf.to(device, dtype) if isinstance(leaf, nn.Module) else leaf


def as_arguments(args: Any) -> tuple[Any, ...]:
    """One tensor stands for itself, as in `args=(x)`."""
    return tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)


def tensors_in(*values: Any) -> list[Tensor]:
    """With those that a function among them plainly holds."""
    return [tensor_of(leaf) for leaf in _reached(values, depth=3) if is_dense(leaf)]


def dtype_of(tensors: list[Tensor], catalog: Catalog) -> str:
    """That of the first that has one of the usual float formats."""
    names = {f"torch.{catalog.read('dtype', name)['torch']}": name for name in catalog.options("dtype")}
    return next((names[str(tensor.dtype)] for tensor in tensors if str(tensor.dtype) in names), "float")


def device_of(tensors: list[Tensor]) -> str:
    devices = (str(tensor.device) for tensor in tensors if tensor.device.type != "cpu")
    return next(devices, "cpu").removesuffix(":0")


def shape_of(args: tuple[Any, ...]) -> dict[str, Any]:
    """A field for each argument that is a number or a text, or that holds tensors."""
    shape: dict[str, Any] = {}
    for position, value in enumerate(args):
        sizes = [list(leaf.shape) for leaf in leaves(value) if isinstance(leaf, Tensor | np.ndarray)]
        if isinstance(value, int | float | str):
            shape[f"arg{position}"] = value
        elif sizes:
            listed = sizes if len(sizes) <= MOST_SIZES else f"{len(sizes)} tensors"
            shape[f"arg{position}"] = listed if sizes[1:] else sizes[0]
    return shape


def _reached(values: Any, depth: int) -> Iterator[Any]:
    for leaf in leaves(values):
        yield leaf
        if depth and isinstance(leaf, functools.partial):
            yield from _reached((leaf.args, leaf.keywords, leaf.func), depth - 1)
        elif depth and inspect.ismethod(leaf):
            yield from _reached(leaf.__self__, depth - 1)
        elif depth and inspect.isfunction(leaf):
            with contextlib.suppress(ValueError):  # a variable that it closes over has no value yet
                named = inspect.getclosurevars(leaf)
                yield from _reached((leaf.__defaults__, named.nonlocals, named.globals), depth - 1)


def _copy(leaf: Any, memo: dict[int, Any]) -> Any:
    if isinstance(leaf, Tensor):
        copied = copy.deepcopy(leaf.detach(), memo) if is_dense(leaf) else leaf.detach().clone()
        pinned = is_dense(leaf) and leaf.is_pinned()
        return (copied.pin_memory() if pinned else copied).requires_grad_(leaf.requires_grad)
    return copy.deepcopy(leaf, memo) if isinstance(leaf, nn.Module | np.ndarray) else leaf


def _loaded(saved: bytes, *rest: Any) -> GivenArguments:
    return GivenArguments(torch.load(io.BytesIO(saved), weights_only=False), *rest)  # the caller's own pickle
