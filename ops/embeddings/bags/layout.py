"""Where a module's tables lie in its one buffer, and how they are described to the kernels."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ops.embeddings.quantize.layout import packed_bytes

# The bits of a weight. Up to 8, a row is a float16 scale, a float16 bias, and codes.
WEIGHT_BITS = {"int8": 8, "int4": 4, "int2": 2, "fp16": 16, "fp32": 32}
TYPE_NAMES = {bits: name for name, bits in WEIGHT_BITS.items()}
HEADER_BYTES = 4
ROW_ALIGNMENT = 16
TABLE_ALIGNMENT = 128
# After the last table, since a CPU kernel reads whole tiles of a row.
PADDING = 256
MOST_ROWS = MOST_INDICES = 2**31 - 1

# On a GPU a thread adds up one chunk of a row, and a bag's threads are in one block.
BLOCK_THREADS = 256


class Table(NamedTuple):
    rows: int
    dim: int
    bits: int

    @property
    def used_bytes(self) -> int:
        return header_bytes(self.bits) + -(-self.dim * self.bits // 8)

    @property
    def row_bytes(self) -> int:
        return -(-self.used_bytes // ROW_ALIGNMENT) * ROW_ALIGNMENT


class Entry(NamedTuple):
    """A table, or on a GPU as much of its width as one block can take. Kernels read it as int64s."""

    start: int  # the byte at which row 0 begins
    rows: int
    row_bytes: int
    bits: int
    table: int  # which of the module's tables, and so which bags
    first_byte: int  # within a row
    dim: int
    column: int  # where its results begin in a row of the output


@dataclass(frozen=True)
class Group:
    """Entries that one launch serves."""

    entries: Tensor
    bits: int
    chunks: int  # of the widest


def header_bytes(bits: int) -> int:
    return HEADER_BYTES if bits <= 8 else 0


def chunk_bytes(bits: int) -> int:
    """No more than 32 weights, whose sums a thread can keep in registers."""
    return 8 if bits == 2 else 16


def table_starts(tables: tuple[Table, ...]) -> list[int]:
    """The first byte of each table, and then the size of the buffer."""
    sizes = (-(-table.rows * table.row_bytes // TABLE_ALIGNMENT) * TABLE_ALIGNMENT for table in tables)
    starts = list(itertools.accumulate(sizes, initial=0))
    starts[-1] += PADDING
    return starts


def output_widths(tables: tuple[Table, ...], output_bits: int) -> list[int]:
    """Each table's elements in a row of the output. `output_bits` is 0 for floats."""
    return [packed_bytes(table.dim, output_bits) if output_bits else table.dim for table in tables]


def works_in_chunks(device: torch.device) -> bool:
    return device.type == "cuda"


def fits_a_block(table: Table) -> bool:
    return table.used_bytes <= BLOCK_THREADS * chunk_bytes(table.bits)


@functools.cache  # for good, since a captured graph may still read them
def groups(tables: tuple[Table, ...], output_bits: int, device: torch.device) -> list[Group]:
    """On the CPU, one of whole tables. On a GPU, one for each weight type and power of two of width."""
    columns = itertools.accumulate(output_widths(tables, output_bits), initial=0)
    whole = [
        Entry(start, table.rows, table.row_bytes, table.bits, index, 0, table.dim, column)
        for index, (table, start, column) in enumerate(
            zip(tables, table_starts(tables), columns, strict=False)
        )
    ]
    if not works_in_chunks(device):
        return [Group(torch.tensor(whole, device=device), 0, 0)]
    return _by_type_and_width(whole, device)


def _by_type_and_width(whole: list[Entry], device: torch.device) -> list[Group]:
    alike: dict[tuple[int, int], list[tuple[Entry, int]]] = {}
    for entry in whole:
        header, chunk, done = header_bytes(entry.bits), chunk_bytes(entry.bits), 0
        while done < entry.dim:
            skipped = 0 if done else header
            dim = min(entry.dim - done, (BLOCK_THREADS * chunk - skipped) * 8 // entry.bits)
            first_byte = header - skipped + done * entry.bits // 8
            chunks = -(-(8 * skipped + dim * entry.bits) // (8 * chunk))
            part = entry._replace(first_byte=first_byte, dim=dim, column=entry.column + done)
            alike.setdefault((entry.bits, (chunks - 1).bit_length()), []).append((part, chunks))
            done += dim
    return [
        Group(torch.tensor([entry for entry, _ in found], device=device), bits, max(n for _, n in found))
        for (bits, _), found in alike.items()
    ]
