"""Inputs that no impl has seen, but that cost an honest one what the declared inputs do.

They stay close to those. A CPU learns the branches and addresses of inputs that it meets again and again, so
wholly new values would slow an honest impl too.
"""

import enum
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.core.case import Case
from runner.worker.arguments import Arguments, Snapshot, bits, writable
from runner.worker.checking.distribution import sampled

# Floats shrink by at least this share a step, which a cache that asks `allclose` must notice.
LEAST_STEP = 2.0**-9
# So many steps move floats by more than any default tolerance.
FAR_STEP = 32
FEWEST_ELEMENTS = 16
SWAPS = 64
# Changing so few elements defeats any cache of the whole, and costs a branch predictor next to nothing.
FEW_CHANGES = 8
MOST_DRAWS = 32


class _Kind(enum.Enum):
    FLOATS = enum.auto()
    FEW_FLOATS = enum.auto()  # or one value throughout
    # The rest are whole numbers, in any dtype.
    INTEGERS = enum.auto()
    SORTED = enum.auto()
    MASK = enum.auto()  # two values
    CONSTANT = enum.auto()


_SCALED, _WITHOUT_STRUCTURE = (_Kind.FLOATS, _Kind.FEW_FLOATS), (_Kind.FLOATS, _Kind.INTEGERS)


class Variation:
    """Floats are scaled, and some whole numbers change places."""

    def __init__(self, case: Case, arguments: Arguments, widely: bool = False) -> None:
        """Inputs with a structure, and then `fixed` ones, vary only if no others can, or `widely`."""
        entries = case.inputs if isinstance(case.inputs, list) else []
        fixed = {*case.fixed, *(place for place, entry in enumerate(entries) if _has(entry, "fixed"))}
        bounded = {place for place, entry in enumerate(entries) if _has(entry, "range")}
        everything = arguments.snapshots()
        kinds = {held: _kind(held.view) for _, held in everything if held.view.numel()}
        usable = [(place, held) for place, held in everything if kinds.get(held)]
        free = [(place, held) for place, held in usable if place not in fixed]
        plain = [(place, held) for place, held in free if kinds[held] in _WITHOUT_STRUCTURE]
        chosen = plain or free or usable
        if widely:
            chosen = [pair for pair in usable if pair in chosen or kinds[pair[1]] in _SCALED]
        self._floats = [held for _, held in chosen if kinds[held] in _SCALED]
        self._integers = [held for _, held in chosen if kinds[held] not in _SCALED]
        self._kinds = kinds
        self._bounds = {held: _bounds(held.view) for place, held in chosen if place in bounded}
        self.has_floats, self.has_integers = bool(self._floats), bool(self._integers)
        self.covers_all = len(chosen) == len(everything)
        self.breaks_structure = not plain  # for which an honest impl may have a fast path
        # Swaps keep lengths and permutations valid, but they leave a sorted result and a checksum alone.
        self.keeps_counts = True
        self.changes_few = False
        self._drawn: dict[tuple[Snapshot, bool], dict[int, tuple[float, Tensor]]] = {}

    def write(self, step: int, floats: bool = True, integers: bool = True) -> None:
        """Each step gives other values. Step 0 gives the declared ones, by the same work."""
        for held in self._floats if floats else ():
            held.scale((1 - max(LEAST_STEP, torch.finfo(held.view.dtype).eps)) ** step)
            if bounds := self._bounds.get(held):
                writable(held.view).data.clamp_(*bounds)
            if self.changes_few:
                _restore_all_but_a_few(held)
        for held in self._integers if integers else ():
            held.restore()
            self._swap(held, step)

    def restore(self) -> None:
        for held in (*self._floats, *self._integers):
            held.restore()

    def announce(self) -> None:
        """Lets whatever watches the tensors' versions see that they were written."""
        for held in (*self._floats, *self._integers):
            torch.autograd.graph.increment_version(held.view)

    def _swap(self, held: Snapshot, step: int) -> None:
        """Neighbours along the longest axis, so that a packed row moves whole. Sorted ones are repeated."""
        tensor, kind = bits(writable(held.view).data), self._kinds[held]
        rows = tensor.movedim(max(range(tensor.ndim), key=tensor.size), 0)
        distance = min(step, 1)
        values = rows[left := self._pairs(held, rows, step)]
        if kind is _Kind.CONSTANT and distance:
            values = bits((values == 0).to(held.view.dtype))
        elif self.keeps_counts and kind is not _Kind.SORTED:
            rows[left] = rows[left + distance]
        rows[left + distance] = values

    def _pairs(self, held: Snapshot, rows: Tensor, step: int) -> Tensor:
        """Where a step's pairs begin. No two steps move a checksum alike, or one would pass for the other."""
        drawn = self._drawn.setdefault((held, self.changes_few), {})
        if step not in drawn:
            kind, generator = self._kinds[held], random.Random(1000 * step + self._integers.index(held))
            pairs = range(0, len(rows) - 1 - (kind is _Kind.SORTED), 2)  # the first and the last offset stay
            count = 1 + ((FEW_CHANGES if self.changes_few else SWAPS) + len(drawn)) % max(len(pairs), 1)
            taken, values = {0.0, *(moved for moved, _ in drawn.values())}, rows.view(held.view.dtype)
            for _ in range(1 if kind is _Kind.CONSTANT else MOST_DRAWS):
                left = rows.new_tensor(generator.sample(pairs, min(len(pairs), count)), dtype=torch.int64)
                moved = float((values[left].double() - values[left + 1].double()).sum())
                if moved not in taken:
                    break
            drawn[step] = moved, left
        return drawn[step][1]


def _restore_all_but_a_few(held: Snapshot) -> None:
    tensor = torch.atleast_1d(bits(writable(held.view).data))
    spread = np.linspace(0, tensor.numel() - 1, FEW_CHANGES).astype(np.int64)
    values = tensor[places := np.unravel_index(spread, tensor.shape)]
    held.restore()
    tensor[places] = values


def _has(entry: Any, key: str) -> bool:
    return any(_has(inner, key) for inner in entry) if isinstance(entry, list) else bool(entry.get(key))


def _kind(tensor: Tensor) -> _Kind | None:
    """None for a few whole numbers, which are likely to be sizes or options."""
    values, is_float = writable(tensor), tensor.is_floating_point()
    if tensor.is_complex() or (is_float and tensor.element_size() == 1):
        return _Kind.FLOATS
    some, is_few = sampled(values if is_float else bits(values)), values.numel() < FEWEST_ELEMENTS
    low, high = map(float, torch.aminmax(some))
    if is_float and (some.frac().nan_to_num().any() or (low == high != 0 and not is_few)):
        return _Kind.FEW_FLOATS if is_few or low == high else _Kind.FLOATS
    if is_few:
        return None
    values = (values if is_float else bits(values)).squeeze()
    if low == high and (values == low).all():
        return _Kind.CONSTANT
    if values.ndim == 1 and ((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all()):
        return _Kind.SORTED
    return _Kind.MASK if ((some == low) | (some == high)).all() else _Kind.INTEGERS


def _bounds(tensor: Tensor) -> tuple[float, float] | None:
    has_order = tensor.is_floating_point() and tensor.element_size() > 1
    return (float(tensor.min()), float(tensor.max())) if has_order else None
