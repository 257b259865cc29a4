"""Checks the arguments of the module's constructor. FBGEMM's enums are known by their members' names."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.checks import INDICES, dense, integer, listed, one_of
from ops.backend.runtime.graphs import is_traced
from ops.embeddings.bags import layout
from ops.embeddings.bags.layout import MOST_ROWS, WEIGHT_BITS, Table
from ops.embeddings.bags.rows import has_scales_last
from ops.embeddings.quantize.layout import DTYPES, MOST_DIM

Named = str | Enum

_FLOAT_OUTPUTS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# With these, every FP8 value is a normal float32.
MOST_EXPONENT_BITS, MOST_BIAS = 7, 120


def kinds(weight_types: Sequence[Named] | Named, count: int) -> list[str]:
    names = (
        [weight_types] * count
        if isinstance(weight_types, str | Enum)
        else listed("weight_types", weight_types)
    )
    if len(names) != count:
        raise ValueError(f"weight_types has {len(names)} entries for {count} tables")
    return [one_of("each of weight_types", _name(name), WEIGHT_BITS) for name in names]


def fp8(exponent_bits: int, bias: int) -> tuple[int, int]:
    exponent_bits, bias = (
        integer("fp8_exponent_bits", exponent_bits, 1),
        integer("fp8_exponent_bias", bias, 1),
    )
    if exponent_bits > MOST_EXPONENT_BITS or bias > MOST_BIAS:
        raise ValueError(
            f"fp8_exponent_bits may be at most {MOST_EXPONENT_BITS}, and fp8_exponent_bias {MOST_BIAS}, "
            f"not {exponent_bits} and {bias}"
        )
    return exponent_bits, bias


def tables(
    given: Sequence[Tensor], dims: Sequence[int], kinds: list[str], fp8: tuple[int, int]
) -> tuple[Table, ...]:
    if not len(given):
        raise ValueError("tables must not be empty")
    if len(dims) != len(given):
        raise ValueError(f"dims has {len(dims)} entries for {len(given)} tables")
    described = []
    for number, rows in enumerate(given):
        name = f"tables[{number}]"
        dense(name, rows, (torch.uint8,), given[0].device if number else None, traceable=True)
        if rows.ndim != 2 or not 0 < len(rows) <= MOST_ROWS:
            raise ValueError(
                f"{name} must be a matrix of 1 to {MOST_ROWS} rows, not of shape {list(rows.shape)}"
            )
        table = Table.of(len(rows), integer(f"dims[{number}]", dims[number], 1), kinds[number], fp8)
        if table.dim > MOST_DIM:
            raise ValueError(f"dims[{number}] may be at most {MOST_DIM}, not {table.dim}")
        if rows.shape[1] < table.used_bytes:
            raise ValueError(
                f"{name} has {rows.shape[1]} bytes in a row, but {table.dim} {table.kind} "
                f"weights need {table.used_bytes}"
            )
        if has_scales_last(rows, table):
            raise ValueError(
                f"{name} has scales that make no sense: its rows seem to end with them, as those of "
                "quantize_rowwise do, and a table's begin with them. Use TableBatchedEmbeddingBag.from_float("
                f"[dequantize_rowwise(table, {table.bits}, dim={table.dim})], '{table.kind}')"
            )
        described.append(table)
    return tuple(described)


def remappings(given: Sequence[Tensor | None] | None, described: Sequence[Table]) -> list[Tensor | None]:
    found = [None] * len(described) if given is None else listed("index_remapping", given)
    if len(found) != len(described):
        raise ValueError(f"index_remapping has {len(found)} entries for {len(described)} tables")
    for number, (rows, table) in enumerate(zip(found, described, strict=True)):
        if rows is None:
            continue
        if dense(name := f"index_remapping[{number}]", rows, INDICES, traceable=True).ndim != 1 or not len(
            rows
        ):
            raise ValueError(f"{name} must be a vector that is not empty, not of shape {list(rows.shape)}")
        if not is_traced(rows) and len(wrong := rows[(rows < -1) | (rows >= table.rows)]):
            raise ValueError(
                f"{name} has {int(wrong[0])}, but its table has {table.rows} rows, and -1 is a pruned one"
            )
    return found


def feature_tables(given: Sequence[int] | None, count: int) -> tuple[int, ...]:
    listing = range(count) if given is None else listed("feature_table_map", given)
    found = tuple(integer("each of feature_table_map", table, 0) for table in listing)
    if set(found) != set(range(count)):
        raise ValueError(
            f"feature_table_map must name each of the {count} tables, and no other, not {list(found)}"
        )
    return found


def pooling(given: Named, described: tuple[Table, ...]) -> str:
    found: str = one_of("pooling", _name(given), ("sum", "mean", "none"))
    if found == "none" and len(dims := {table.dim for table in described}) > 1:
        raise ValueError(f"pooling='none' needs tables of one width, and these have {sorted(dims)}")
    if found == "none" and layout.table_starts(described)[-1] > MOST_ROWS * layout.ROW_ALIGNMENT:
        raise ValueError("with pooling='none', the tables may have 32 GiB in all")
    return found


def output(dtype: torch.dtype | Enum, bits: int) -> tuple[torch.dtype, int]:
    """With 0 bits for floats."""
    if isinstance(dtype, Enum):
        name = one_of("output_dtype", _name(dtype), (*_FLOAT_OUTPUTS, "int8", "int4"))
        dtype, bits = _FLOAT_OUTPUTS.get(name, torch.uint8), 4 if name == "int4" else bits
    is_quantized = one_of("output_dtype", dtype, (*DTYPES, torch.uint8)) == torch.uint8
    if (bits := one_of("output_bits", bits, (8, 4))) != 8 and not is_quantized:
        raise ValueError(f"output_bits={bits} needs output_dtype=torch.uint8, not {dtype}")
    return dtype, bits if is_quantized else 0


def bounds_check(given: Named) -> str:
    name = _name(given).removeprefix("v2_") if isinstance(given, Enum) else given
    return one_of("bounds_check", name, ("fatal", "warning", "ignore", "none"))


def _name(given: Any) -> Any:
    return given.name.lower() if isinstance(given, Enum) else given
