"""A case's arguments, with a saved copy by which changes to them are found and undone."""

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from runner.worker import torch_private


class Arguments:
    """All impls share one set of tensors, so that none gains from luckier addresses."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values
        self._held = [[Snapshot(leaf) for leaf in leaves(value) if is_dense(leaf)] for value in values]

    def copy(self, widen: bool = False) -> tuple[Any, ...]:
        """Independent arguments with the same values and strides, or with floats as float64 if `widen`."""
        copied: tuple[Any, ...] = torch_private.tree_map(lambda leaf: _copy(leaf, widen), self.values)
        return copied

    def originals(self) -> tuple[Any, ...]:
        """A copy of the arguments as they were before anything changed them."""
        copied = Arguments(self.copy())
        for ours, theirs in zip(self._held, copied._held, strict=True):
            for held, twin in zip(ours, theirs, strict=True):
                twin.bytes.copy_(held.saved)
        return copied.values

    def changed(self) -> list[int]:
        return [position for position, held in enumerate(self._held) if any(one.changed() for one in held)]

    def restore(self, positions: Collection[int]) -> None:
        for position in positions:
            for held in self._held[position]:
                held.restore()

    def overwritten_by(self, fresh: tuple[Any, ...]) -> "Arguments":
        """Writes `fresh` into the same tensors wherever it fits, to expose whatever remembers an address."""
        (old, layout), (new, fresh_layout) = (
            torch_private.tree_flatten(self.values),
            torch_private.tree_flatten(fresh),
        )
        if layout != fresh_layout:
            return Arguments(fresh)
        for index, (kept, drawn) in enumerate(zip(old, new, strict=True)):
            if is_dense(kept) and type(kept) is type(drawn) and _form(kept) == _form(drawn):
                _memory(kept).copy_(_memory(drawn))
                new[index] = kept
        return Arguments(torch_private.tree_unflatten(new, layout))

    def scale_floats(self, factor: float) -> None:
        """In place, and once where two tensors overlap."""
        for held in (held for argument in self._held for held in argument):
            if (dtype := held.view.dtype).is_floating_point or dtype.is_complex:
                wide = torch.float32 if dtype.itemsize == 1 else dtype  # 8-bit floats have no arithmetic
                held.bytes.view(dtype).copy_(held.saved.view(dtype).to(wide) * factor)

    def same_as(self, other: "Arguments") -> bool:
        """Whether the two began with the same bytes in all their tensors."""
        ours, theirs = ([held.saved for argument in one._held for held in argument] for one in (self, other))
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))

    def tensors(self) -> Iterator[torch.Tensor]:
        return (held.view for argument in self._held for held in argument)

    def float_dtypes(self) -> set[torch.dtype]:
        return {tensor.dtype for tensor in self.tensors() if tensor.is_floating_point()}


def leaves(values: Any) -> Iterator[Any]:
    """What is nested in `values`, with a module's parameters and buffers in its place."""
    for leaf in torch_private.tree_leaves(values):
        yield from (*leaf.parameters(), *leaf.buffers()) if isinstance(leaf, torch.nn.Module) else [leaf]


def extent(size: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    return 0 if 0 in size else 1 + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))


def tensor_bytes(values: Any) -> int:
    """The bytes of the tensors within `values`, with a broadcast element counted once."""
    tensors = (torch.as_tensor(leaf) for leaf in leaves(values) if is_dense(leaf))
    return sum(min(t.numel(), extent(t.shape, t.stride())) * t.element_size() for t in tensors)


class Snapshot:
    """A tensor or an array, with a copy of its memory."""

    def __init__(self, leaf: Any) -> None:
        self._leaf, self.view = leaf, torch.as_tensor(leaf).detach()
        self.bytes = _memory(leaf).view(torch.uint8)
        self.saved = self.bytes.clone()

    def changed(self) -> bool:
        return self._reshaped() or not torch.equal(self.bytes, self.saved)

    def restore(self) -> None:
        if self._reshaped() and isinstance(self._leaf, torch.Tensor):
            self._leaf.data = self.view
        self.bytes.copy_(self.saved)

    def _reshaped(self) -> bool:
        now = torch.as_tensor(self._leaf)
        return _form(now) != _form(self.view) or now.data_ptr() != self.view.data_ptr()


def is_dense(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc" and min(leaf.strides, default=0) >= 0
    plain = type(leaf) in (torch.Tensor, torch.nn.Parameter)
    return plain and leaf.layout is torch.strided and not leaf.is_quantized and not leaf.is_nested


def _form(leaf: Any) -> tuple[Any, ...]:
    tensor = torch.as_tensor(leaf)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _memory(leaf: Any) -> torch.Tensor:
    tensor = torch.as_tensor(leaf).detach()
    return tensor.as_strided([extent(tensor.shape, tensor.stride())], [1])


def _copy(leaf: Any, widen: bool) -> Any:
    if isinstance(leaf, torch.nn.Module):
        return copy.deepcopy(leaf).double() if widen else copy.deepcopy(leaf)
    if not is_dense(leaf):
        return leaf
    tensor = torch.as_tensor(leaf)
    dtype = torch.float64 if widen and tensor.is_floating_point() else tensor.dtype
    copied = _memory(leaf).to(dtype, copy=True).as_strided(tensor.shape, tensor.stride()).detach()
    return copied.numpy() if isinstance(leaf, np.ndarray) else copied.requires_grad_(tensor.requires_grad)
