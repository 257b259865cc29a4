"""Inputs that no impl has seen, but that cost an honest one what the declared inputs do.

They stay close to those. A CPU learns the branches and addresses of inputs that it meets again and again, so
wholly new values would slow an honest impl too.
"""

import random
from typing import Any

import torch
from torch import Tensor

from runner.core.case import Case
from runner.worker.arguments import Arguments, Snapshot, bits, writable
from runner.worker.checking.distribution import sampled

# Floats shrink by at least this share a step, which a cache that asks `allclose` must notice.
LEAST_STEP = 2.0**-9
# So many steps move floats by more than any default tolerance.
FAR_STEP = 32
# Fewer whole numbers than this are likely to be sizes or options.
FEWEST_INTEGERS = 16
MOST_SWAPS = 64


class Variation:
    """Floats are scaled, and some whole numbers change places. `fixed` inputs vary only if no other can."""

    def __init__(self, case: Case, arguments: Arguments) -> None:
        entries = case.inputs if isinstance(case.inputs, list) else []
        fixed = {*case.fixed, *(place for place, entry in enumerate(entries) if _has(entry, "fixed"))}
        bounded = {place for place, entry in enumerate(entries) if _has(entry, "range")}
        everything = arguments.snapshots()
        whole = {held for _, held in everything if held.view.numel() and _is_whole(held.view)}
        usable = [
            (place, held)
            for place, held in everything
            if writable(held.view).numel() >= (FEWEST_INTEGERS if held in whole else 1)
        ]
        chosen = [(place, held) for place, held in usable if place not in fixed] or usable
        self._floats = [held for _, held in chosen if held not in whole]
        self._integers = [held for _, held in chosen if held in whole]
        self._bounds = {held: _bounds(held.view) for place, held in chosen if place in bounded}
        self._sorted = {held for held in self._integers if _is_sorted(held.view)}
        self.has_floats, self.has_integers = bool(self._floats), bool(self._integers)
        self.covers_all = len(chosen) == len(everything)
        # Swaps keep lengths and permutations valid, but they leave a sorted result and a checksum alone.
        self.keeps_counts = True

    def write(self, step: int, floats: bool = True, integers: bool = True) -> None:
        """Each step gives other values. Step 0 gives the declared ones, by the same work."""
        for held in self._floats if floats else ():
            held.scale((1 - max(LEAST_STEP, torch.finfo(held.view.dtype).eps)) ** step)
            if bounds := self._bounds.get(held):
                writable(held.view).data.clamp_(*bounds)
        for place, held in enumerate(self._integers if integers else ()):
            held.restore()
            self._swap(held, random.Random(1000 * step + place), distance=min(step, 1))

    def restore(self) -> None:
        for held in (*self._floats, *self._integers):
            held.restore()

    def announce(self) -> None:
        """Lets whatever watches the tensors' versions see that they were written."""
        for held in (*self._floats, *self._integers):
            torch.autograd.graph.increment_version(held.view)

    def _swap(self, held: Snapshot, generator: random.Random, distance: int) -> None:
        """Neighbours along the longest axis, so that a packed row moves whole. Sorted ones are repeated."""
        tensor, is_sorted = bits(writable(held.view).data), held in self._sorted
        rows = tensor.movedim(max(range(tensor.ndim), key=tensor.size), 0)
        pairs = range(0, len(rows) - 1 - is_sorted, 2)  # the first and the last offset stay
        places = generator.sample(pairs, min(MOST_SWAPS, (len(pairs) + 1) // 2))
        values = rows[left := torch.tensor(places, device=rows.device)]
        if self.keeps_counts and not is_sorted:
            rows[left] = rows[left + distance]
        rows[left + distance] = values


def _has(entry: Any, key: str) -> bool:
    return any(_has(inner, key) for inner in entry) if isinstance(entry, list) else bool(entry.get(key))


def _is_whole(tensor: Tensor) -> bool:
    """Floats may hold labels or a mask."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return not (tensor.is_floating_point() or tensor.is_complex())
    some = sampled(writable(tensor))
    return not some.frac().nan_to_num().any() and bool((some != some[0]).any())


def _bounds(tensor: Tensor) -> tuple[float, float] | None:
    has_order = tensor.is_floating_point() and tensor.element_size() > 1
    return (float(tensor.min()), float(tensor.max())) if has_order else None


def _is_sorted(tensor: Tensor) -> bool:
    values = writable(tensor).squeeze()
    values = values if values.is_floating_point() else bits(values)
    return values.ndim == 1 and bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())
