"""One call of the module: its argument checks, its bounds modes and its launches."""

import json
from dataclasses import dataclass, field
from typing import NoReturn, Self, cast

import torch
from torch import Tensor

from ops.backend.runtime.checks import INDICES, dense, kernels_for
from ops.backend.runtime.plans import CallPlan, allocator, planned
from ops.embeddings.bags import layout
from ops.embeddings.bags.layout import MOST_INDICES, Table
from ops.embeddings.quantize.api import quantize_tables

_INPUTS = ("indices", INDICES), ("offsets", INDICES), ("per_sample_weights", (torch.float32,))


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick
class Options:
    tables: tuple[Table, ...]
    pooling: str
    output_dtype: torch.dtype
    output_bits: int  # 0 for floats
    bounds_check: str
    # All the above. A graph passes it on in far less time than three integers for each table.
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        dtype = str(self.output_dtype).removeprefix("torch.")
        fields = self.tables, self.pooling, dtype, self.output_bits, self.bounds_check
        object.__setattr__(self, "text", json.dumps(fields))

    @classmethod
    def parse(cls, text: str) -> Self:
        tables, pooling, dtype, *rest = json.loads(text)
        return cls(tuple(Table(*table) for table in tables), pooling, getattr(torch, dtype), *rest)

    def fused_bits(self, device: torch.device) -> int:
        """The bits that the kernels themselves write. On a GPU they quantise only rows that fit a block."""
        split = layout.works_in_chunks(device) and not all(map(layout.fits_a_block, self.tables))
        return 0 if split else self.output_bits


def _plan(tensors: tuple[Tensor, ...], options: Options) -> CallPlan[Tensor]:
    from ops.embeddings.bags.arithmetic import Form, Repair  # this loads Numba

    tables, device = options.tables, tensors[0].device
    kernels = kernels_for("ops.embeddings.bags", device)
    _check_buffers(tensors[0], tensors[1], tables)
    for (name, allowed), tensor in zip(_INPUTS, tensors[2:], strict=False):
        if dense(name, tensor, allowed).device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the tables are on {device}")
        if tensor.ndim != 1:
            raise ValueError(f"{name} must have one dimension, not {tensor.ndim}")

    bits = options.fused_bits(device)
    unfused = bits != options.output_bits
    form = Form(tensors[2].dtype, tensors[3].dtype, torch.float32 if unfused else options.output_dtype, bits)
    groups = layout.groups(tables, bits, device)
    launch, empty = kernels.launcher(form, device, tables, groups), allocator(device)
    width, most_batch = (
        sum(layout.output_widths(tables, bits)),
        MOST_INDICES // sum(len(g.entries) for g in groups),
    )
    repairing, counting = options.bounds_check != "none", options.bounds_check in ("fatal", "warning")
    fatal = options.bounds_check == "fatal"
    switches = len(tensors) == 5, options.pooling == "mean", counting

    def run(
        weights: Tensor,
        warnings: Tensor,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None = None,
    ) -> Tensor:
        count, bags = indices.numel(), offsets.numel() - 1
        batch = bags // len(tables)
        if bags < 0 or bags % len(tables):
            raise ValueError(f"offsets must have {len(tables)} * batch + 1 entries, not {bags + 1}")
        if sample_weights is not None and sample_weights.numel() != count:
            raise ValueError(f"per_sample_weights has {sample_weights.numel()} entries for {count} indices")
        if count > MOST_INDICES or batch > most_batch:
            raise ValueError(
                f"indices and offsets must each have under 2^31 entries, not {count} and {bags + 1}"
            )
        if weights.data_ptr() % layout.ROW_ALIGNMENT:
            raise ValueError(f"the module's weights must be aligned to {layout.ROW_ALIGNMENT} bytes")

        output, used = empty((batch, width), (width, 1), form.output), offsets
        # A count of its own keeps a fatal check apart from other threads' and streams' calls.
        own_count = empty((1,), (1,), torch.int64) if fatal else warnings
        if repairing:
            used = empty((bags + 1,), (1,), form.offsets)
            task = Repair(offsets.data_ptr(), used.data_ptr(), own_count.data_ptr(), count, bags, counting)
            kernels.repair(form.offsets, device, task)
        if batch:
            launch(
                output.data_ptr(), weights.data_ptr(), indices.data_ptr(), used.data_ptr(),
                0 if sample_weights is None else sample_weights.data_ptr(), own_count.data_ptr(),
                count, batch, width, *switches,
            )  # fmt: skip
        if fatal and own_count.item():
            _refuse(tables, indices, offsets, used)
        return (
            quantize_tables(output, [table.dim for table in tables], options.output_bits)
            if unfused
            else output
        )

    return run


def _traced(tensors: tuple[Tensor, ...], options: Options) -> Tensor:
    """Checks what the operator's schema needs. The rest is checked when the graph runs."""
    bags = [dense(name, one, allowed) for (name, allowed), one in zip(_INPUTS, tensors[2:], strict=False)]
    return cast(Tensor, torch.ops.opsweep.look_up(tensors[0], tensors[1], bags, options.text))


# Takes the module's weights and warning count, and the indices, offsets and any per-sample weights.
look_up = planned(_plan, batched=[2, 3, 4], traced=_traced)


def _check_buffers(weights: Tensor, warnings: Tensor, tables: tuple[Table, ...]) -> None:
    size = layout.table_starts(tables)[-1]
    if dense("the module's weights", weights, (torch.uint8,)).numel() != size:
        raise ValueError(f"the module's weights must be {size} bytes, not {weights.numel()}")
    if dense("bounds_check_warning", warnings, (torch.int64,), weights.device).numel() != 1:
        raise ValueError("bounds_check_warning must have one element")


def _refuse(tables: tuple[Table, ...], indices: Tensor, offsets: Tensor, repaired: Tensor) -> NoReturn:
    if (wrong := (offsets != repaired).nonzero()).numel():
        at = int(wrong[0])
        raise IndexError(
            f"offsets[{at}] is {int(offsets[at])}, but offsets must not descend, and must go from 0 or more "
            f"to the number of indices, {len(indices)}"
        )
    bounds = offsets[:: (len(offsets) - 1) // len(tables)].tolist()
    for number, table in enumerate(tables):
        own = indices[bounds[number] : bounds[number + 1]]
        if (wrong := ((own < -1) | (own >= table.rows)).nonzero()).numel():
            at = bounds[number] + int(wrong[0])
            raise IndexError(f"indices[{at}] is {int(indices[at])}, but table {number} has {table.rows} rows")
    raise IndexError("indices or offsets were out of bounds, and were changed during the call")
