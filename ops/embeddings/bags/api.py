"""The public module and the checks of its tables."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ops.backend.runtime.checks import dense, integer, listed, one_of
from ops.backend.runtime.torch_private import HookedModule, buffers_of
from ops.embeddings.bags import layout
from ops.embeddings.bags.layout import MOST_ROWS, TYPE_NAMES, WEIGHT_BITS, Table
from ops.embeddings.bags.lookup import Options, look_up
from ops.embeddings.bags.rows import as_rows, has_scales_last
from ops.embeddings.quantize.layout import DTYPES, MOST_DIM


class TableBatchedEmbeddingBag(HookedModule):
    """Pools bags of rows from many tables in one call, for inference.

    `tables` are uint8 rows in FBGEMM's layout, with any padding, and are copied. `weight_types` are "int8",
    "int4", "int2", "fp16" or "fp32". `pooling` is "sum" or "mean". With `output_dtype=torch.uint8` each
    pooled row is quantised to `output_bits`, 8 or 4, as `quantize_tables` would.

    An index of -1 is a pruned row. Any other outside its table reads row 0, and offsets are made to ascend
    to the number of indices. `bounds_check="fatal"` raises for either, and waits for the device to do so.
    "warning" counts them in `bounds_check_warning`, anew at each call, and "ignore" does not. "none" skips
    the pass over the offsets: bad ones give unspecified sums, but no read is out of bounds.
    """

    weights: Tensor
    specs: Tensor
    bounds_check_warning: Tensor

    def __init__(
        self,
        tables: Sequence[Tensor],
        dims: Sequence[int],
        weight_types: Sequence[str] | str,
        pooling: str = "sum",
        output_dtype: torch.dtype = torch.float16,
        bounds_check: str = "warning",
        output_bits: int = 8,
    ) -> None:
        super().__init__()
        described = _describe(tables, listed("dims", dims), _bits(weight_types, len(tables)))
        quantized = one_of("output_dtype", output_dtype, (*DTYPES, torch.uint8)) == torch.uint8
        output_bits = one_of("output_bits", output_bits, (8, 4))
        if output_bits != 8 and not quantized:
            raise ValueError(f"output_bits={output_bits} needs output_dtype=torch.uint8, not {output_dtype}")
        self._options = Options(
            described,
            one_of("pooling", pooling, ("sum", "mean")),
            output_dtype,
            output_bits if quantized else 0,
            one_of("bounds_check", bounds_check, ("fatal", "warning", "ignore", "none")),
        )
        device = tables[0].device
        size = layout.table_starts(described)[-1]
        self.register_buffer("weights", torch.zeros(size, dtype=torch.uint8, device=device))
        # Only for `load_state_dict`, which must not take another module's bytes for ours.
        self.register_buffer("specs", torch.tensor(described, device=device))
        self.register_buffer(
            "bounds_check_warning", torch.zeros(1, dtype=torch.int64, device=device), persistent=False
        )
        for ours, given in zip(self.tables, tables, strict=True):
            ours.copy_(given[:, : ours.shape[1]])
        self._upload()

    @classmethod
    def from_float(cls, weights: Sequence[Tensor], weight_types: Sequence[str] | str, **options: Any) -> Self:
        """Quantises each `[rows, dim]` matrix of `weights` row by row. `options` are the constructor's."""
        each = enumerate(zip(weights, _bits(weight_types, len(weights)), strict=True))
        tables = [as_rows(f"weights[{number}]", matrix, bits) for number, (matrix, bits) in each]
        return cls(tables, [matrix.shape[1] for matrix in weights], weight_types, **options)

    @property
    def tables(self) -> list[Tensor]:
        """Views of each table's rows, without padding."""
        described = self._options.tables
        return [
            self.weights[start : start + table.rows * table.row_bytes].view(table.rows, -1)[
                :, : table.used_bytes
            ]
            for table, start in zip(described, layout.table_starts(described), strict=False)
        ]

    @property
    def dims(self) -> list[int]:
        return [table.dim for table in self._options.tables]

    @property
    def weight_types(self) -> list[str]:
        return [TYPE_NAMES[table.bits] for table in self._options.tables]

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """Bag `t * batch + b` is table `t`'s for sample `b`, whose row has the tables side by side."""
        buffers = buffers_of(self)
        tensors = buffers["weights"], buffers["bounds_check_warning"], indices, offsets
        return look_up(
            tensors if per_sample_weights is None else (*tensors, per_sample_weights), (self._options,)
        )

    if TYPE_CHECKING:  # a module's call is untyped
        __call__ = forward

    def extra_repr(self) -> str:
        options = self._options
        output = f"int{options.output_bits}" if options.output_bits else options.output_dtype
        return (
            f"{len(options.tables)} tables of {'/'.join(dict.fromkeys(self.weight_types))}, "
            f"{sum(self.dims)} columns, pooling={options.pooling}, output={output}, "
            f"bounds_check={options.bounds_check}"
        )

    def after_conversion(self) -> None:
        self.specs = torch.tensor(self._options.tables, device=self.weights.device)  # `to_empty` loses them
        self._upload()

    def _upload(self) -> None:
        """Tells the device of the tables now, so that the first call need not wait for that."""
        if (device := self.weights.device).type == "cuda":
            layout.groups(self._options.tables, self._options.fused_bits(device), device)

    def why_not_loadable(self, state_dict: Mapping[str, Any], prefix: str) -> str | None:
        stored, ours = state_dict.get(f"{prefix}specs"), [list(table) for table in self._options.tables]
        if stored is None or stored.is_meta or stored.tolist() == ours:
            return None
        return f"{prefix}specs: the stored tables' rows, dims and bits are {stored.tolist()}, not {ours}"


def _bits(weight_types: Sequence[str] | str, count: int) -> list[int]:
    names = [weight_types] * count if isinstance(weight_types, str) else listed("weight_types", weight_types)
    if len(names) != count:
        raise ValueError(f"weight_types has {len(names)} entries for {count} tables")
    return [WEIGHT_BITS[one_of("each of weight_types", name, WEIGHT_BITS)] for name in names]


def _describe(tables: Sequence[Tensor], dims: Sequence[int], bits: list[int]) -> tuple[Table, ...]:
    if not len(tables):
        raise ValueError("tables must not be empty")
    if len(dims) != len(tables):
        raise ValueError(f"dims has {len(dims)} entries for {len(tables)} tables")
    described = []
    for number, given in enumerate(tables):
        name = f"tables[{number}]"
        dense(name, given, (torch.uint8,), tables[0].device if number else None)
        if given.ndim != 2 or not 0 < len(given) <= MOST_ROWS:
            raise ValueError(
                f"{name} must be a matrix of 1 to {MOST_ROWS} rows, not of shape {list(given.shape)}"
            )
        table = Table(len(given), integer(f"dims[{number}]", dims[number], 1), bits[number])
        if table.dim > MOST_DIM:
            raise ValueError(f"dims[{number}] may be at most {MOST_DIM}, not {table.dim}")
        if given.shape[1] < table.used_bytes:
            raise ValueError(
                f"{name} has {given.shape[1]} bytes in a row, but {table.dim} {TYPE_NAMES[table.bits]} "
                f"weights need {table.used_bytes}"
            )
        if has_scales_last(given, table.dim, table.bits):
            raise ValueError(
                f"{name} has scales that make no sense: its rows seem to end with them, as those of "
                "quantize_rowwise do, and a table's begin with them. Use TableBatchedEmbeddingBag.from_float("
                f"[dequantize_rowwise(table, {table.bits}, dim={table.dim})], '{TYPE_NAMES[table.bits]}')"
            )
        described.append(table)
    return tuple(described)
