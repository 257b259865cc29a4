"""Benchmark inputs, their byte counts, and the check of a result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops.backend.case import Case, chosen
from ops.backend.runtime.checks import integer, one_of, real
from ops.embeddings.bags.api import TableBatchedEmbeddingBag
from ops.embeddings.bags.layout import HEADER_BYTES, WEIGHT_BITS, Table, output_widths
from ops.embeddings.quantize.bench import check_quantized, cycled, dims_of, shape_or_dtype_error

BOUNDS_MODES = ("none", "ignore", "warning", "fatal")
OUTPUT_BITS = {"float": 0, "int8": 8, "int4": 4}
# Errors beyond the output's own rounding, as shares of the largest output: that of float32 sums, and that of
# FBGEMM's CUDA kernels, which round each weight to float16.
SUM_ERROR, HALF_WEIGHTS_ERROR = 1e-5, 1e-3


class Arguments(NamedTuple):
    tables: list[Tensor]
    dims: list[int]
    weight_types: list[str]
    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    pooling: str
    output_dtype: torch.dtype
    output_bits: int


def inputs(case: Case) -> tuple[Any, ...]:
    shape, random = case.shape, torch.Generator(case.device).manual_seed(case.seed)
    described, bits = described_tables(case), output_bits(case)
    chosen(case, "bounds_check", BOUNDS_MODES)
    if real("shape.zipf", shape["zipf"]) < 0 or not 0 <= real("shape.pruned", shape["pruned"]) <= 1:
        raise ValueError("shape.zipf must not be negative, and shape.pruned must be from 0 to 1")
    lengths = bag_lengths(
        len(described) * shape["batch"], shape["length"], chosen(case, "ragged", (False, True)), random
    )
    indices, offsets = draw_bags(lengths, shape["rows"], shape["zipf"], random)
    uniform = functools.partial(torch.rand, len(indices), generator=random, device=case.device)
    arguments = Arguments(
        [draw_table(table, random) for table in described], dims_of(case), _weight_types(case),
        indices.masked_fill_(uniform() < shape["pruned"], -1), offsets,
        uniform() * 2 - 0.5 if chosen(case, "weighted", (False, True)) else None,
        chosen(case, "pooling", ("sum", "mean")), torch.uint8 if bits else case.dtype, bits or 8,
    )  # fmt: skip
    return tuple(arguments)


def described_tables(case: Case) -> tuple[Table, ...]:
    rows, pairs = (
        integer("shape.rows", case.shape["rows"], 1),
        zip(dims_of(case), _weight_types(case), strict=True),
    )
    return tuple(Table.of(rows, dim, kind) for dim, kind in pairs)


def output_bits(case: Case) -> int:
    return OUTPUT_BITS[chosen(case, "output", OUTPUT_BITS)]


def _weight_types(case: Case) -> list[str]:
    return [one_of("shape.weights", kind, WEIGHT_BITS) for kind in cycled(case, "weights")]


def draw_table(table: Table, random: torch.Generator) -> Tensor:
    """Unpadded rows of signed weights about 1 in size. Each row of codes has its own scale and bias."""
    if not table.header_bytes:
        weights = torch.randn(table.rows, table.dim, generator=random, device=random.device)
        return weights.to({8: torch.float8_e4m3fn, 16: torch.float16, 32: torch.float32}[table.bits]).view(
            torch.uint8
        )
    size = table.rows * table.used_bytes
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=random.device).random_(
        -(2**63), None, generator=random
    )
    rows = words.view(torch.uint8)[:size].view(table.rows, -1)
    span, centre = torch.rand(2, table.rows, generator=random, device=random.device)
    header = torch.stack([(1 + span) / (2**table.bits - 1), (centre - 0.5) / 4 - (1 + span) / 2], 1)
    rows[:, :HEADER_BYTES] = header.half().view(torch.uint8)
    return rows


def bag_lengths(bags: int, mean: int, ragged: bool, random: torch.Generator) -> Tensor:
    """Ragged lengths are exponential, so some are 0 and a few are long. Every seed shuffles the same ones."""
    if not ragged:
        return torch.full([bags], mean, device=random.device)
    quantiles = (torch.randperm(bags, generator=random, device=random.device).double() + 0.5) / max(bags, 1)
    return (-mean * quantiles.log()).round().long()


def draw_bags(lengths: Tensor, rows: int, zipf: float, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """The int32 indices, which ascend in each bag, and the offsets. Row `k` by rank has odds `k ** -zipf`."""
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    odds = torch.arange(1, rows + 1, dtype=torch.float64, device=random.device).pow_(-zipf).cumsum_(0)
    draws = torch.rand(int(offsets[-1]), generator=random, dtype=torch.float64, device=random.device)
    ranks = torch.searchsorted(odds, draws * odds[-1]).clamp_(max=rows - 1)
    indices = torch.randperm(rows, generator=random, device=random.device)[ranks]
    indices = (torch.repeat_interleave(lengths) * rows + indices).sort().values % rows
    return indices.int(), offsets.int()


def ours(case: Case, *args: Any) -> Callable[[], Tensor]:
    given = Arguments(*args)
    module = TableBatchedEmbeddingBag(
        given.tables,
        given.dims,
        given.weight_types,
        given.pooling,
        given.output_dtype,
        case.shape["bounds_check"],
        given.output_bits,
    )
    return functools.partial(module, given.indices, given.offsets, given.per_sample_weights)


def bytes_moved(case: Case) -> float:
    shape, tables = case.shape, described_tables(case)
    bits = output_bits(case)
    written = sum(output_widths(tables, bits)) * (1 if bits else case.dtype.itemsize)
    looked_up = shape["batch"] * shape["length"]
    read = lookup_bytes(tables, shape["batch"], shape["length"], shape["zipf"], shape["pruned"])
    return float(read + 4 * shape["weighted"] * looked_up * len(tables) + shape["batch"] * written)


def lookup_bytes(
    tables: Sequence[Table], batch: int, length: int, zipf: float = 0, pruned: float = 0
) -> float:
    """The indices and offsets, and once each the rows that a batch is expected to ask for."""
    odds = torch.arange(1, tables[0].rows + 1, dtype=torch.float64).pow_(-zipf)
    distinct = float((1 - (1 - odds / odds.sum()) ** (batch * length * (1 - pruned))).sum())
    return sum(distinct * table.used_bytes + 4 * batch * (length + 1) for table in tables)


def check(got: Any, want: Tensor, args: tuple[Any, ...], error: float = SUM_ERROR) -> str | dict[str, float]:
    given = Arguments(*args)
    if given.output_dtype == torch.uint8:
        return check_quantized(got, want, given.dims, given.output_bits, packed=True)
    return check_sums(got, want, given.output_dtype, error)


def check_peer(got: Any, want: Tensor, args: tuple[Any, ...]) -> str | dict[str, float]:
    return check(got, want, args, HALF_WEIGHTS_ERROR if want.is_cuda else SUM_ERROR)


def check_sums(got: Any, exact: Tensor, dtype: torch.dtype, error: float) -> str | dict[str, float]:
    if problem := shape_or_dtype_error(got, exact.shape, dtype):
        return problem
    if not exact.numel():
        return {"max_error": 0.0}
    exact = exact.to(got.device)
    allowed = exact.abs().mul_(torch.finfo(dtype).eps / 2).add_(error * float(exact.abs().max()))
    errors = (got - exact).abs_()
    if (bad := ~(errors <= allowed)).any():
        at = tuple(bad.nonzero()[0].tolist())
        expected = f"{float(exact[at]):.7g} within {float(allowed[at]):.3g}"
        return f"element {list(at)} is {float(got[at]):.7g}, expected {expected}"
    return {"max_error": float(errors.max())}
