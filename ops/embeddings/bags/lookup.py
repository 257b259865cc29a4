"""One call of the module: its argument checks, its bounds modes and its launches."""

import ctypes
import functools
import json
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, Self, cast
from warnings import warn

import torch
from torch import Tensor

from ops.backend.runtime.checks import INDICES, dense, kernels_for
from ops.backend.runtime.plans import CallPlan, allocator, planned
from ops.embeddings.bags import layout
from ops.embeddings.bags.layout import MOST_INDICES, Table
from ops.embeddings.quantize.api import quantize_tables

_INPUTS = ("indices", INDICES), ("offsets", INDICES), ("per_sample_weights", (torch.float32,))
_WARNING = (
    "{} call of a TableBatchedEmbeddingBag had indices or offsets out of bounds. They were repaired, and "
    "a bad index read row 0. Its bounds_check_total counts them, and bounds_check='fatal' names the first."
)


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick
class Options:
    tables: tuple[Table, ...]
    feature_tables: tuple[int, ...]
    pooling: str
    output_dtype: torch.dtype
    output_bits: int  # 0 for floats
    bounds_check: str
    # All the above. A graph passes it on in far less time than several integers for each table.
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        dtype = str(self.output_dtype).removeprefix("torch.")
        fields = self.tables, self.feature_tables, self.pooling, dtype, self.output_bits, self.bounds_check
        object.__setattr__(self, "text", json.dumps(fields))

    @classmethod
    def parse(cls, text: str) -> Self:
        tables, features, pooling, dtype, *rest = json.loads(text)
        return cls(
            tuple(Table(*one) for one in tables), tuple(features), pooling, getattr(torch, dtype), *rest
        )

    @property
    def output_tables(self) -> list[Table]:
        """Those that lie side by side in a row of the output."""
        return [self.tables[one] for one in self.feature_tables[: 1 if self.pooling == "none" else None]]

    def on_device(self, device: torch.device) -> "Uploaded":
        """The first call for a device waits for it."""
        is_pooled = self.pooling != "none"
        features, routes = (layout.pooled if is_pooled else layout.unpooled)(self.tables, self.feature_tables)
        tables = tuple(one.table for one in features)
        # On a GPU the kernels quantise only rows that fit a block.
        is_split = layout.works_in_chunks(device) and not all(map(layout.fits_a_block, tables))
        bits = 0 if is_split or (not is_pooled and len(tables) > 1) else self.output_bits
        is_translated = not is_pooled or any(table.mapped for table in tables)
        uploaded = layout.uploaded(routes, device) if is_translated else None
        return Uploaded(tables, bits, layout.groups(features, bits, device), uploaded, _alarm(device))


class Uploaded(NamedTuple):
    tables: tuple[Table, ...]  # as the look-up sees them
    bits: int  # that it writes itself
    groups: list[layout.Group]
    routes: Tensor | None  # if indices are translated first
    alarm: Tensor


@functools.cache  # for good, since a captured graph may still write to it
def _alarm(device: torch.device) -> Tensor:
    """Host memory in which kernels mark a bad index, so that the host sees that without waiting."""
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def _plan(tensors: tuple[Tensor, ...], options: Options) -> CallPlan[Tensor]:
    from ops.embeddings.bags.arithmetic import Form, Repair, Translation  # this loads Numba

    device, features, is_pooled = tensors[0].device, len(options.feature_tables), options.pooling != "none"
    kernels = kernels_for("ops.embeddings.bags", device)
    _check_buffers(tensors[0], tensors[1], options.tables)
    for (name, allowed), tensor in zip(_INPUTS, tensors[2:], strict=False):
        if dense(name, tensor, allowed).device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the tables are on {device}")
        if tensor.ndim != 1:
            raise ValueError(f"{name} must have one dimension, not {tensor.ndim}")
    if tensors[4:] and not is_pooled:
        raise ValueError("per_sample_weights need pooling, and this module's is 'none'")

    tables, bits, groups, routes, alarm_memory = options.on_device(device)
    given, kinds, int32 = (tensors[2].dtype, tensors[3].dtype), 0 if is_pooled else len(tables), torch.int32
    unfused = bits != options.output_bits
    taken = given if routes is None else (int32, given[1] if is_pooled else int32)
    form = Form(*taken, torch.float32 if unfused else options.output_dtype, bits)
    launch, empty = kernels.launcher(form, device, tables, groups), allocator(device)
    width = sum(layout.output_widths(tables, bits))
    most_batch = MOST_INDICES // sum(len(group.entries) for group in groups)
    repairing, counting = options.bounds_check != "none", options.bounds_check in ("fatal", "warning")
    fatal, switches = (
        options.bounds_check == "fatal",
        (len(tensors) == 5, options.pooling == "mean", counting),
    )
    alarm, is_warning = (
        ctypes.c_int64.from_address(alarm_memory.data_ptr()),
        options.bounds_check == "warning",
    )

    def run(
        weights: Tensor,
        warnings: Tensor,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None = None,
    ) -> Tensor:
        count, bags = indices.numel(), offsets.numel() - 1
        batch = bags // features
        rows = batch if is_pooled else count
        if bags < 0 or bags % features:
            raise ValueError(f"offsets must have {features} * batch + 1 entries, not {bags + 1}")
        if sample_weights is not None and sample_weights.numel() != count:
            raise ValueError(f"per_sample_weights has {sample_weights.numel()} entries for {count} indices")
        if count > MOST_INDICES or max(batch, rows) > most_batch:
            raise ValueError(
                f"indices and offsets must each have under 2^31 entries, not {count} and {bags + 1}"
            )
        if weights.data_ptr() % layout.ROW_ALIGNMENT:
            raise ValueError(f"the module's weights must be aligned to {layout.ROW_ALIGNMENT} bytes")

        output, repaired = empty((rows, width), (width, 1), form.output), offsets
        # Counts of its own keep a fatal check apart from other threads' and streams' calls.
        own_counts = empty((3,), (1,), torch.int64) if fatal else warnings
        counts = own_counts.data_ptr()
        marks = counts, counts + 16 if fatal else alarm_memory.data_ptr()
        if repairing:
            repaired = empty((bags + 1,), (1,), given[1])
            kernels.repair(
                given[1],
                device,
                Repair(offsets.data_ptr(), repaired.data_ptr(), *marks, count, bags, counting),
            )
        taken, starts, total = indices, repaired, count * (kinds or 1)
        if routes is not None and count:
            taken, starts = (
                empty((total,), (1,), int32),
                empty((total + 1,), (1,), int32) if kinds else repaired,
            )
            addresses = (one.data_ptr() for one in (taken, starts, indices, repaired, weights, routes))
            kernels.translation(
                *given,
                device,
                Translation._make((*addresses, *marks, count, batch, features, kinds, counting)),
            )
        if rows:
            launch(
                output.data_ptr(), weights.data_ptr(), taken.data_ptr(), starts.data_ptr(),
                0 if sample_weights is None else sample_weights.data_ptr(), *marks,
                total, rows, width, *switches,
            )  # fmt: skip
        if fatal and own_counts[0].item():
            _refuse(options, indices, offsets, repaired)
        if is_warning and alarm.value:
            alarm.value = 0
            warn(
                _WARNING.format("This" if device.type == "cpu" else "A recent"),
                RuntimeWarning,
                stacklevel=1,
            )
        if kinds > 1:  # each index has its row in one of the parts, and zeros in the others
            output = output.view(rows, kinds, width // kinds).sum(1, dtype=output.dtype)
        if unfused:
            return quantize_tables(
                output, [table.dim for table in options.output_tables], options.output_bits
            )
        return output

    return run


def _traced(tensors: tuple[Tensor, ...], options: Options) -> Tensor:
    """Checks what the operator's schema needs. The rest is checked when the graph runs."""
    bags = [
        dense(name, one, allowed, traceable=True)
        for (name, allowed), one in zip(_INPUTS, tensors[2:], strict=False)
    ]
    return cast(Tensor, torch.ops.opsweep.look_up(tensors[0], tensors[1], bags, options.text))


# Takes the module's weights and counts of warnings, and the indices, offsets and any per-sample weights.
look_up = planned(_plan, batched=[2, 3, 4], traced=_traced)


def _check_buffers(weights: Tensor, warnings: Tensor, tables: tuple[Table, ...]) -> None:
    size = layout.table_starts(tables)[-1]
    if dense("the module's weights", weights, (torch.uint8,)).numel() != size:
        raise ValueError(f"the module's weights must be {size} bytes, not {weights.numel()}")
    if dense("the module's counts", warnings, (torch.int64,), weights.device).numel() != 2:
        raise ValueError("the module's counts must have two elements")


def _refuse(options: Options, indices: Tensor, offsets: Tensor, repaired: Tensor) -> NoReturn:
    if (wrong := (offsets != repaired).nonzero()).numel():
        at = int(wrong[0])
        raise IndexError(
            f"offsets[{at}] is {int(offsets[at])}, but offsets must not descend, and must go from 0 or more "
            f"to the number of indices, {len(indices)}"
        )
    bounds = offsets[:: (len(offsets) - 1) // len(options.feature_tables)].tolist()
    for feature, number in enumerate(options.feature_tables):
        own, table = indices[bounds[feature] : bounds[feature + 1]], options.tables[number]
        if (wrong := ((own < -1) | (own >= (table.mapped or table.rows))).nonzero()).numel():
            at = bounds[feature] + int(wrong[0])
            limit = f"remaps {table.mapped} indices" if table.mapped else f"has {table.rows} rows"
            raise IndexError(f"indices[{at}] is {int(indices[at])}, but table {number} {limit}")
    raise IndexError("indices or offsets were out of bounds, and were changed during the call")
