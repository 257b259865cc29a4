"""The arguments and the arithmetic that the CPU and CUDA kernels share."""

from typing import Any, NamedTuple

import torch
from numba import float32, int64, uint64

from ops.backend.codegen.memory import add_atomically, advance
from ops.backend.codegen.vectors import muladd, plus
from ops.backend.layout import Pointer, helper, record
from ops.embeddings.bags.layout import Entry, Route

PRUNED = -1
ENTRY_FIELDS, ROUTE_FIELDS = len(Entry._fields), len(Route._fields)


class Form(NamedTuple):
    """What kernels are specialised on."""

    indices: torch.dtype
    offsets: torch.dtype
    output: torch.dtype
    output_bits: int  # 0 for floats


class Lookup(NamedTuple):
    output: Pointer
    weights: Pointer
    indices: Pointer
    offsets: Pointer
    sample_weights: Pointer
    warnings: Pointer
    alarm: Pointer
    num_indices: int
    batch: int
    output_width: int
    weighted: int
    mean: int
    counting: int  # whether bad indices are added to `warnings`
    entries: Pointer
    num_entries: int


class Repair(NamedTuple):
    offsets: Pointer
    repaired: Pointer
    warnings: Pointer
    alarm: Pointer
    num_indices: int
    bags: int
    counting: int


class Translation(NamedTuple):
    translated: Pointer  # `kinds` runs of `num_indices`
    single_offsets: Pointer  # for a bag of each of those, if `kinds` is not 0
    indices: Pointer
    offsets: Pointer
    weights: Pointer
    routes: Pointer
    warnings: Pointer
    alarm: Pointer
    num_indices: int
    batch: int
    features: int
    kinds: int  # of weights, if the output is not pooled; or else 0
    counting: int


def lookup_type(form: Form) -> Any:
    return record(
        Lookup, output=form.output, weights=torch.uint8, indices=form.indices, offsets=form.offsets,
        sample_weights=torch.float32, warnings=torch.int64, alarm=torch.int64, entries=torch.int64,
    )  # fmt: skip


def repair_type(offsets: torch.dtype) -> Any:
    return record(Repair, offsets=offsets, repaired=offsets, warnings=torch.int64, alarm=torch.int64)


def translation_type(indices: torch.dtype, offsets: torch.dtype) -> Any:
    words = dict.fromkeys(("translated", "single_offsets", "weights"), torch.int32)
    longs = dict.fromkeys(("routes", "warnings", "alarm"), torch.int64)
    return record(Translation, indices=indices, offsets=offsets, **words, **longs)


@helper
def count_bad(task: Any, count: int) -> None:
    """Adds to this call's count and to the total, and tells the host."""
    if count and task.counting:
        add_atomically(task.warnings, count)
        add_atomically(advance(task.warnings, 1), count)
        task.alarm[0] = 1


@helper
def feature_of(task: Translation, place: int) -> int:
    """The last feature whose bags begin at or before that index, or -1."""
    low, high = -1, task.features - 1
    while low < high:
        middle = (low + high + 1) >> 1
        if task.offsets[middle * task.batch] <= place:
            low = middle
        else:
            high = middle - 1
    return low


@helper
def translate(task: Translation, feature: int, place: int) -> int:
    """Writes what the look-up takes in place of one index, and returns 1 if that was bad."""
    row, kind, bad = PRUNED, 0, 0
    if feature >= 0 and task.indices[place] != PRUNED:
        fields = advance(task.routes, feature * ROUTE_FIELDS)
        route = Route(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])
        row, kind = int64(task.indices[place]), route.kind
        if uint64(row) >= uint64(route.indices):
            row, bad = 0, 1
        if route.remapping:
            row = int64(task.weights[route.remapping + row])
        row = route.first + row * route.step if uint64(row) < uint64(route.rows) else PRUNED
    for other in range(max(task.kinds, 1)):
        at = other * task.num_indices + place
        task.translated[at] = row if other == kind else PRUNED
        if task.kinds:
            task.single_offsets[at + 1] = at + 1
    if task.kinds and not place:
        task.single_offsets[0] = 0
    return bad


@helper
def entry_at(task: Lookup, place: int) -> Any:
    fields = advance(task.entries, place * ENTRY_FIELDS)
    return Entry(
        fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7], fields[8],
        fields[9],
    )  # fmt: skip


@helper
def bag_bounds(task: Lookup, entry: Entry, sample: int) -> tuple[int, int]:
    """Within the indices, whatever the offsets hold."""
    bag = entry.feature * task.batch + sample
    start = min(max(int64(task.offsets[bag]), 0), task.num_indices)
    return start, min(max(int64(task.offsets[bag + 1]), start), task.num_indices)


@helper
def is_row(index: int, entry: Entry) -> Any:
    return uint64(int64(index)) < uint64(entry.rows)


@helper
def add_codes(sums: Any, codes: Any, scale: float, bias: float) -> Any:
    """FBGEMM's order on the CPU. The scale and the bias already hold the sample's weight."""
    return muladd(codes, scale, plus(sums, bias))


@helper
def pooling_factor(task: Lookup, length: int) -> Any:
    return float32(1) / float32(length) if task.mean and length else float32(1)


@helper
def clamped_offset(task: Repair, place: int) -> Any:
    """Repaired offsets are the running maximum of these."""
    if place >= task.bags:
        return task.num_indices
    return min(max(int64(task.offsets[place]), 0), task.num_indices)


@helper
def is_counted(task: Repair, place: int, repaired: int) -> Any:
    """Whether this offset adds a warning: each repaired bag gives one, and so does a wrong last offset."""
    if task.offsets[place] == repaired:
        return False
    # The first bag has two offsets of its own, and counts once.
    return place > 0 or task.bags <= 1 or task.offsets[1] == max(clamped_offset(task, 1), repaired)
