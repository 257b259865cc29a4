"""CPU kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import float32, float64, int32, int64

from ops.backend import cpu
from ops.backend.codegen.floats import exp, inverse_of_one_plus
from ops.backend.codegen.loops import gather, share, use_widest_vectors
from ops.backend.codegen.memory import advance, local_array
from ops.backend.layout import Definition, Pointer, helper, record
from ops.calibration.arithmetic import (
    Form,
    Problem,
    Settings,
    cell_of,
    owned_values,
    predict,
    problem_type,
    shifted,
    slot_of,
    uniform_bin,
    weighted_rate,
)

# Logits in one pass of each stage: the stages' buffers stay in L1.
BATCH = 512
# The fewest logits that repay a thread.
GRAIN = 8192
# Working out every bin's rate first pays with this many logits for each table entry.
LOGITS_PER_RATE = 2
# Comparing with so few boundaries, all in vectors, is quicker than searching them.
FEW_EDGES = 16


class Scratch(NamedTuple):
    rates: Pointer  # the weighted rate of each table entry
    totals: Pointer  # the segment values that each part owns
    guide: Pointer  # `cells` entries (see `cell_of`), then the most boundaries in any cell
    num_rates: int  # 0 where logits read the tables themselves
    cells: int


_SCRATCH = record(Scratch, rates=torch.float64, totals=torch.int64, guide=torch.int32)
_NO_SCRATCH = Scratch(0, 0, 0, 0, 0)


def launcher(form: Form, device: torch.device, settings: Settings, count: int) -> Callable[..., None]:
    """Returns a function of the fields of `Problem` up to `num_values`."""
    if count <= BATCH:  # preparing anything would take longer than the work
        return _calibrate(*form).on_one_thread(count, *settings, *_NO_SCRATCH)
    num_bins, entries = settings[1], (settings[0] + 1) * settings[1]
    num_rates = entries if count >= LOGITS_PER_RATE * entries else 0
    # With few logits, building a guide would cost more than the steps that it saves.
    cells = min(count, 2 * num_bins) if form[0] == "generic" and 8 * count >= num_bins else 0
    return lambda *fields: _launch(form, Problem._make((*fields, count, *settings)), num_rates, cells)


def _launch(form: Form, task: Problem, num_rates: int, cells: int) -> None:
    variant, parts, scratch = form[0], cpu.count_parts(task.logits, GRAIN), _NO_SCRATCH
    if num_rates or cells or (parts > 1 and variant != "plain"):
        memory = torch.empty(num_rates + parts + cells // 2 + 1, dtype=torch.int64, device="cpu")
        rates = memory.data_ptr()
        scratch = Scratch(rates, rates + 8 * num_rates, rates + 8 * (num_rates + parts), num_rates, cells)
        _prepare(variant != "plain", form[2])(parts, *task, *scratch)
    _calibrate(*form)(parts, *task, *scratch)


@cpu.kernel
def _prepare(segmented: bool, lengths: torch.dtype) -> Definition:
    def body(task: Problem, scratch: Scratch, part: int, parts: int) -> None:
        """Fills this part's share of the scratch memory."""
        use_widest_vectors()
        start, stop = share(scratch.num_rates, part, parts)
        for entry in range(start, stop):
            scratch.rates[entry] = weighted_rate(task, task.examples[entry], task.positives[entry])
        if segmented and parts > 1:
            start, stop = share(task.logits, part, parts)
            total = 0
            for i in range(start, stop):
                total += owned_values(task, task.lengths[i])
            scratch.totals[part] = total
        if scratch.cells and part == 0:
            _build_guide(task, scratch.guide, scratch.cells)

    return Definition(body, [problem_type(torch.float32, lengths, torch.int64), _SCRATCH])


@cpu.kernel
def _calibrate(variant: str, dtype: torch.dtype, lengths: torch.dtype, values: torch.dtype) -> Definition:
    segmented, searched = variant != "plain", variant == "generic"
    exp_type = float64 if dtype == torch.float64 else float32

    def body(task: Problem, scratch: Scratch, part: int, parts: int) -> None:
        """A thread owns a range of logits and takes it in batches, one short loop for each stage.

        The arithmetic stages vectorise. The table reads have no branch and do not depend on each other, so
        many cache misses are in flight at once.
        """
        use_widest_vectors()
        p, rate = local_array(float64, BATCH), local_array(float64, BATCH)
        examples, ids = local_array(float64, BATCH), local_array(int32, BATCH)
        odds = local_array(exp_type, BATCH)
        position = 0
        if segmented:
            for earlier in range(part):
                position += scratch.totals[earlier]

        start, stop = share(task.logits, part, parts)
        for first in range(start, stop, BATCH):
            size = min(BATCH, stop - first)
            for i in range(size):
                odds[i] = shifted(task, task.logit[first + i])
            for i in range(size):
                odds[i] = exp(-odds[i])
            for i in range(size):
                p[i] = inverse_of_one_plus(odds[i])
            if searched:
                _search(task, scratch, p, ids, size)
            else:
                for i in range(size):
                    ids[i] = uniform_bin(task, p[i])
            if segmented and task.num_values:
                position = _add_slots(task, advance(task.lengths, first), position, ids, size)

            if scratch.num_rates:
                gather(rate, scratch.rates, ids, size)
            else:
                gather(examples, task.examples, ids, size)
                gather(rate, task.positives, ids, size)
                for i in range(size):
                    rate[i] = weighted_rate(task, examples[i], rate[i])

            for i in range(size):
                task.prediction[first + i] = predict(task, p[i], rate[i])
            for i in range(size):
                task.bin_ids[first + i] = ids[i]

    return Definition(body, [problem_type(dtype, lengths, values), _SCRATCH])


@helper
def _add_slots(task: Problem, lengths: Pointer, position: int, ids: Pointer, size: int) -> int:
    """Moves each bin into its logit's histogram, and returns the position of the next segment value."""
    use_widest_vectors()
    places, value = local_array(int64, BATCH), local_array(task.values, BATCH)
    for i in range(size):
        places[i] = owned_values(task, lengths[i])
    for i in range(size):
        places[i], position = position, position + places[i]
    reads = local_array(int32, BATCH)
    for i in range(size):
        reads[i] = min(places[i], task.num_values - 1)
    gather(value, task.values, reads, size)
    for i in range(size):
        single = (lengths[i] == 1) & (places[i] < task.num_values)
        ids[i] += slot_of(task, value[i]) * task.num_bins * single
    return position


@helper
def _build_guide(task: Problem, guide: Pointer, cells: int) -> None:
    for cell in range(cells):
        guide[cell] = 0
    for edge in range(task.num_bins - 1):
        guide[cell_of(task.boundaries[edge], cells)] += 1
    below = fullest = 0
    for cell in range(cells):
        inside = guide[cell]
        guide[cell] = below
        below += inside
        fullest = max(fullest, inside)
    guide[cells] = fullest


@helper
def _search(task: Problem, scratch: Scratch, p: Pointer, ids: Pointer, size: int) -> None:
    """Counts the boundaries below each probability. The whole batch takes each halving step together."""
    use_widest_vectors()
    probes, boundary = local_array(int32, BATCH), local_array(float64, BATCH)
    edges = candidates = task.num_bins - 1
    if scratch.cells:
        for i in range(size):
            probes[i] = cell_of(p[i], scratch.cells)
        gather(ids, scratch.guide, probes, size)
        for i in range(size):
            ids[i] = ids[i] if p[i] == p[i] else 0
        candidates = int64(scratch.guide[scratch.cells])
    else:
        for i in range(size):
            ids[i] = 0
        if edges <= FEW_EDGES:
            for edge in range(edges):
                value = task.boundaries[edge]
                for i in range(size):
                    ids[i] += value < p[i]
            candidates = 0

    while candidates:
        stride = (candidates + 1) >> 1
        for i in range(size):
            probes[i] = min(ids[i] + stride, edges) - 1
        gather(boundary, task.boundaries, probes, size)
        for i in range(size):
            ids[i] = probes[i] + 1 if boundary[i] < p[i] else ids[i]
        candidates -= stride
