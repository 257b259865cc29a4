"""Where a module's tables lie in its one buffer, and how they are described to the kernels."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ops.embeddings.quantize.layout import packed_bytes

# The bits of a weight. In an `int` type, a row is a float16 scale, a float16 bias, and codes.
WEIGHT_BITS = {"int8": 8, "int4": 4, "int2": 2, "fp8": 8, "fp16": 16, "fp32": 32}
# FBGEMM's default for FP8: the bits of the exponent, and its bias. There is no infinity and no NaN.
FP8 = 4, 7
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
    exponent_bits: int = 0  # of FP8
    exponent_bias: int = 0
    mapped: int = 0  # the indices that its remapping has, which follows its rows as int32

    @classmethod
    def of(cls, rows: int, dim: int, kind: str, fp8: tuple[int, int] = FP8) -> "Table":
        return cls(rows, dim, WEIGHT_BITS[kind], *(fp8 if kind == "fp8" else ()))

    @property
    def kind(self) -> str:
        return f"{'int' if self.header_bytes else 'fp'}{self.bits}"

    @property
    def header_bytes(self) -> int:
        return header_bytes(self.bits, bool(self.exponent_bits))

    @property
    def used_bytes(self) -> int:
        return self.header_bytes + -(-self.dim * self.bits // 8)

    @property
    def row_bytes(self) -> int:
        return -(-self.used_bytes // ROW_ALIGNMENT) * ROW_ALIGNMENT


class Entry(NamedTuple):
    """A table, or on a GPU as much of its width as one block can take. Kernels read it as int64s."""

    start: int  # the byte at which row 0 begins
    rows: int
    row_bytes: int
    bits: int
    feature: int  # and so which bags
    first_byte: int  # within a row
    dim: int
    column: int  # where its results begin in a row of the output
    exponent_bits: int
    exponent_bias: int


class Route(NamedTuple):
    """From a feature's index to the one that the look-up takes. Kernels read it as int64s."""

    indices: int  # how many are valid
    remapping: int  # where it begins in the buffer, in int32s; or 0
    rows: int
    first: int  # row `r` becomes `first + r * step`
    step: int
    kind: int  # which of the runs of indices gets it


class Placed(NamedTuple):
    """The table that a feature reads."""

    table: Table
    start: int
    row_bytes: int  # from one index to the next


@dataclass(frozen=True)
class Group:
    """Entries that one launch serves."""

    entries: Tensor
    bits: int
    is_float8: bool
    chunks: int  # of the widest


def header_bytes(bits: int, is_float8: bool) -> int:
    return HEADER_BYTES if bits <= 8 and not is_float8 else 0


def chunk_bytes(bits: int) -> int:
    """No more than 32 weights, whose sums a thread can keep in registers."""
    return 8 if bits == 2 else 16


def table_starts(tables: tuple[Table, ...]) -> list[int]:
    """The first byte of each table, and then the size of the buffer."""
    sizes = (
        -(-(table.rows * table.row_bytes + 4 * table.mapped) // TABLE_ALIGNMENT) * TABLE_ALIGNMENT
        for table in tables
    )
    starts = list(itertools.accumulate(sizes, initial=0))
    starts[-1] += PADDING
    return starts


def output_widths(tables: Iterable[Table], output_bits: int) -> list[int]:
    """Each table's elements in a row of the output. `output_bits` is 0 for floats."""
    return [packed_bytes(table.dim, output_bits) if output_bits else table.dim for table in tables]


def works_in_chunks(device: torch.device) -> bool:
    return device.type == "cuda"


def fits_a_block(table: Table) -> bool:
    return table.used_bytes <= BLOCK_THREADS * chunk_bytes(table.bits)


@functools.cache  # for good, since a captured graph may still read them
def groups(features: tuple[Placed, ...], output_bits: int, device: torch.device) -> list[Group]:
    """On the CPU, one of whole tables. On a GPU, one for each weight type and power of two of width."""
    columns = itertools.accumulate(output_widths([one.table for one in features], output_bits), initial=0)
    whole = [
        Entry(
            start,
            table.rows,
            step,
            table.bits,
            index,
            0,
            table.dim,
            column,
            table.exponent_bits,
            table.exponent_bias,
        )
        for index, ((table, start, step), column) in enumerate(zip(features, columns, strict=False))
    ]
    if not works_in_chunks(device):
        return [Group(torch.tensor(whole, device=device), 0, False, 0)]
    return _by_type_and_width(whole, device)


def pooled(
    tables: tuple[Table, ...], feature_tables: tuple[int, ...]
) -> tuple[tuple[Placed, ...], tuple[Route, ...]]:
    """What the look-up reads, and the way there for each feature."""
    starts = table_starts(tables)
    features = tuple(Placed(tables[one], starts[one], tables[one].row_bytes) for one in feature_tables)
    return features, tuple(_route(one, 0, 1, 0) for one in features)


def unpooled(
    tables: tuple[Table, ...], feature_tables: tuple[int, ...]
) -> tuple[tuple[Placed, ...], tuple[Route, ...]]:
    """Each index is a bag. For each type of weights, the buffer is one table with a row every 16 bytes."""
    features, _ = pooled(tables, feature_tables)
    whole = [one.table._replace(rows=table_starts(tables)[-1] // ROW_ALIGNMENT, mapped=0) for one in features]
    kinds = list(dict.fromkeys(whole))
    routes = (
        _route(one, one.start // ROW_ALIGNMENT, one.row_bytes // ROW_ALIGNMENT, kinds.index(kind))
        for one, kind in zip(features, whole, strict=True)
    )
    return tuple(Placed(kind, 0, ROW_ALIGNMENT) for kind in kinds), tuple(routes)


def _route(feature: Placed, first: int, step: int, kind: int) -> Route:
    table, start, row_bytes = feature
    remapping = (start + table.rows * row_bytes) // 4 if table.mapped else 0
    return Route(table.mapped or table.rows, remapping, table.rows, first, step, kind)


@functools.cache
def uploaded(routes: tuple[Route, ...], device: torch.device) -> Tensor:
    return torch.tensor(routes, device=device)


def _by_type_and_width(whole: list[Entry], device: torch.device) -> list[Group]:
    alike: dict[tuple[int, bool, int], list[tuple[Entry, int]]] = {}
    for entry in whole:
        is_float8 = bool(entry.exponent_bits)
        header, chunk, done = header_bytes(entry.bits, is_float8), chunk_bytes(entry.bits), 0
        while done < entry.dim:
            skipped = 0 if done else header
            dim = min(entry.dim - done, (BLOCK_THREADS * chunk - skipped) * 8 // entry.bits)
            first_byte = header - skipped + done * entry.bits // 8
            chunks = -(-(8 * skipped + dim * entry.bits) // (8 * chunk))
            part = entry._replace(first_byte=first_byte, dim=dim, column=entry.column + done)
            alike.setdefault((entry.bits, is_float8, (chunks - 1).bit_length()), []).append((part, chunks))
            done += dim
    return [
        Group(
            torch.tensor([entry for entry, _ in found], device=device),
            bits,
            is_float8,
            max(n for _, n in found),
        )
        for (bits, is_float8, _), found in alike.items()
    ]
