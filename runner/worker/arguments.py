"""A case's arguments, with a saved copy by which changes to them are found and undone."""

import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.worker import torch_private
from runner.worker.checking.guards import ArgumentZones

_PLAIN = (torch.Tensor, np.ndarray, torch.dtype, torch.device, int, float, complex, str, type(None))


class Arguments:
    """All impls share one set of tensors, so that none gains from luckier addresses."""

    def __init__(self, values: tuple[Any, ...], guarded: bool = False) -> None:
        self.values = values
        placed = [
            (position, leaf) for position, value in enumerate(values * guarded) for leaf in leaves(value)
        ]
        tensors = (pair for pair in placed if isinstance(pair[1], torch.Tensor) and is_dense(pair[1]))
        # An object of another kind may hold a tensor's address.
        self.guards = ArgumentZones(tensors, may_move=all(isinstance(leaf, _PLAIN) for _, leaf in placed))
        self._save()

    @property
    def shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in self._tensors()]

    def resaved(self) -> "Arguments":
        """The same tensors and guard zones, with the values that they hold now as the originals."""
        twin = copy.copy(self)
        twin._save()
        return twin

    def originals(self, widen: bool = False) -> tuple[Any, ...]:
        """Independent arguments as these were before anything changed them. `widen` makes floats float64."""
        copied: tuple[Any, ...] = torch_private.tree_map(lambda leaf: _copy(leaf, widen), tuple(self.values))
        for ours, value in zip(self._held, copied, strict=True):
            for held, twin in zip(ours, dense_tensors(value), strict=False):
                if held.changed() and twin.shape == held.view.shape:
                    writable(twin).copy_(writable(held.original()))
        return copied

    def differing(self, copies: tuple[Any, ...]) -> list[int]:
        """The positions at which what `originals` gave has changed since."""

        def differs(held: Snapshot, twin: torch.Tensor) -> bool:
            return twin.shape != held.view.shape or not torch.equal(
                bits(twin.to(held.view.dtype)), bits(held.original())
            )

        pairs = enumerate(zip(self._held, copies, strict=True))
        return [
            position for position, (held, value) in pairs if any(map(differs, held, dense_tensors(value)))
        ]

    def changed(self) -> list[int]:
        return [position for position, held in enumerate(self._held) if any(one.changed() for one in held)]

    def restore(self, positions: Collection[int]) -> None:
        for position in positions:
            for held in self._held[position]:
                held.restore()

    def put_back(self) -> None:
        """Restores all after new values were written, and lets whatever watches their versions see that."""
        for held in itertools.chain(*self._held):
            held.restore()
            torch.autograd.graph.increment_version(held.view)

    def overwritten_by(self, fresh: tuple[Any, ...]) -> "Arguments":
        """Writes `fresh` into the same tensors wherever it fits, to expose whatever remembers an address."""
        (old, layout), (new, fresh_layout) = map(
            torch_private.tree_flatten, (tuple(self.values), tuple(fresh))
        )
        if layout != fresh_layout:
            return Arguments(fresh, guarded=True)
        for index, (kept, drawn) in enumerate(zip(old, new, strict=True)):
            if is_dense(kept) and type(kept) is type(drawn) and _form(kept) == _form(drawn):
                _memory(kept).copy_(_memory(drawn))
                new[index] = kept
        twin = copy.copy(self)
        twin.values = torch_private.tree_unflatten(new, layout)
        twin._save()
        return twin

    def scale_floats(self, factor: float) -> None:
        """In place, and once where two tensors overlap."""
        for held in itertools.chain(*self._held):
            if held.view.is_floating_point() or held.view.is_complex():
                held.scale(factor)

    def snapshots(self) -> list[tuple[int, "Snapshot"]]:
        """With their positions. A module's tensors are left out."""
        bare = set(map(id, torch_private.tree_leaves(self.values)))
        return [(place, one) for place, held in enumerate(self._held) for one in held if id(one.leaf) in bare]

    def same_as(self, other: "Arguments") -> bool:
        """Whether the two began with the same bytes in all their tensors."""
        ours, theirs = ([held.saved for held in itertools.chain(*one._held)] for one in (self, other))
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))

    def float_dtypes(self) -> set[torch.dtype]:
        return {tensor.dtype for tensor in self._tensors() if tensor.is_floating_point()}

    def _save(self) -> None:
        self._held = [[Snapshot(leaf) for leaf in leaves(value) if is_dense(leaf)] for value in self.values]

    def _tensors(self) -> Iterator[torch.Tensor]:
        return (held.view for held in itertools.chain(*self._held))


def tensor_of(leaf: Any) -> torch.Tensor:
    """In the same memory, where `torch.as_tensor` would copy to a default device that someone has set."""
    return leaf if isinstance(leaf, torch.Tensor) else torch.from_numpy(leaf)


def dense_tensors(values: Any) -> list[torch.Tensor]:
    """The tensors and arrays within `values`, as tensors that share their memory."""
    return [tensor_of(leaf).detach() for leaf in leaves(values) if is_dense(leaf)]


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or its memory if its elements overlap."""
    return (
        _memory(tensor)
        if extent(tensor.shape, tensor.stride()) < tensor.numel() or 0 in tensor.stride()
        else tensor
    )


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view with one element along each axis that is broadcast."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0:
            tensor = tensor.narrow(axis, 0, min(tensor.size(axis), 1))
    return tensor


def leaves(values: Any) -> Iterator[Any]:
    """What is nested in `values`, with a module's parameters and buffers in its place."""
    for leaf in torch_private.tree_leaves(values):
        yield from (*leaf.parameters(), *leaf.buffers()) if isinstance(leaf, torch.nn.Module) else [leaf]


def extent(size: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, gaps included."""
    return 0 if 0 in size else 1 + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))


def tensor_bytes(values: Any) -> int:
    """The bytes of the tensors within `values`, with a broadcast element counted once."""
    tensors = (tensor_of(leaf) for leaf in leaves(values) if is_dense(leaf))
    return sum(min(t.numel(), extent(t.shape, t.stride())) * t.element_size() for t in tensors)


class Span(NamedTuple):
    """The addresses of the storage beneath a tensor or an array."""

    start: int
    end: int

    @classmethod
    def of(cls, leaf: Any) -> "Span":
        storage = tensor_of(leaf).untyped_storage()
        return cls(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


class Snapshot:
    """A tensor or an array, with a copy of its memory."""

    def __init__(self, leaf: Any) -> None:
        self.leaf, self.view = leaf, tensor_of(leaf).detach()
        # Restoring through the storage leaves the version alone, so a graph that holds it stays valid.
        view, size = self.view, self.view.element_size()
        place = int(view.storage_offset()) * size, [extent(view.shape, view.stride()) * size], [1]
        self.bytes = view.new_empty(0, dtype=torch.uint8).set_(view.untyped_storage(), *place)
        self.saved = self.bytes.clone()

    def original(self) -> torch.Tensor:
        memory = self.saved.view(self.view.dtype)
        memory = memory.conj() if self.view.is_conj() else memory
        return (-memory if self.view.is_neg() else memory).as_strided(self.view.shape, self.view.stride())

    def changed(self) -> bool:
        return self._reshaped() or not torch.equal(self.bytes, self.saved)

    def restore(self) -> None:
        if self._reshaped() and isinstance(self.leaf, torch.Tensor):
            self.leaf.data = self.view
        self.bytes.copy_(self.saved)

    def scale(self, factor: float) -> None:
        """Writes its original floats times `factor`."""
        memory, saved = self.bytes.view(self.view.dtype), self.saved.view(self.view.dtype)
        if saved.element_size() == 1:  # 8-bit floats have no arithmetic
            memory.copy_(saved.float() * factor)
        else:
            torch.mul(saved, factor, out=memory)

    def _reshaped(self) -> bool:
        now = tensor_of(self.leaf)
        return _form(now) != _form(self.view) or now.data_ptr() != self.view.data_ptr()


def is_dense(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc" and min(leaf.strides, default=0) >= 0
    plain = type(leaf) in (torch.Tensor, torch.nn.Parameter)
    return plain and leaf.layout is torch.strided and not leaf.is_quantized and not leaf.is_nested


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """Equal wherever the bytes are, NaN included."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.resolve_neg().view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[real.element_size()]
    )


def _form(leaf: Any) -> tuple[Any, ...]:
    tensor = tensor_of(leaf)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _memory(leaf: Any) -> torch.Tensor:
    tensor = tensor_of(leaf).detach()
    return tensor.as_strided([extent(tensor.shape, tensor.stride())], [1])


def _copy(leaf: Any, widen: bool) -> Any:
    if isinstance(leaf, torch.nn.Module):
        return copy.deepcopy(leaf).double() if widen else copy.deepcopy(leaf)
    if not is_dense(leaf):
        is_sparse = type(leaf) is torch.Tensor and leaf.layout is not torch.strided
        return (
            leaf.detach().double().requires_grad_(leaf.requires_grad)
            if widen and is_sparse and leaf.is_floating_point()
            else leaf
        )
    tensor = tensor_of(leaf)
    dtype = torch.float64 if widen and tensor.is_floating_point() else tensor.dtype
    copied = _memory(leaf).to(dtype, copy=True).as_strided(tensor.shape, tensor.stride()).detach()
    return copied.numpy() if isinstance(leaf, np.ndarray) else copied.requires_grad_(tensor.requires_grad)
