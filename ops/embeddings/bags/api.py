"""The public module."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ops.backend.runtime.checks import listed
from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.torch_private import HookedModule, buffers_of
from ops.embeddings.bags import arguments, fbgemm_module, layout
from ops.embeddings.bags.arguments import Named
from ops.embeddings.bags.layout import FP8, Table
from ops.embeddings.bags.lookup import Options, look_up
from ops.embeddings.bags.rows import as_rows

_SPECS = "rows, dims and bits (then any FP8 exponent bits and bias, and remapped indices)"


class TableBatchedEmbeddingBag(HookedModule):
    """Pools bags of rows from many tables in one call, for inference.

    `tables` are uint8 rows in FBGEMM's layout, with any padding, and are copied. `weight_types` are "int8",
    "int4", "int2", "fp8", "fp16" or "fp32". `pooling` is "sum", "mean" or "none". With
    `output_dtype=torch.uint8` each row is quantised to `output_bits`, 8 or 4, as `quantize_tables` would.
    FBGEMM's enums stand for any of these names.

    `feature_table_map` gives the table of each feature, and `index_remapping` the row of each index in a
    pruned table.

    An index of -1 is a pruned row. Any other outside its table reads row 0, and offsets are made to ascend
    to the number of indices. `bounds_check="fatal"` raises for either, and waits for the device to do so.
    "warning" warns and counts them, without waiting, and "ignore" does neither. "none" skips the pass over
    the offsets: bad ones give unspecified sums, but no read is out of bounds.
    """

    weights: Tensor
    specs: Tensor
    counts: Tensor  # of bad indices and offsets: in the last call, and in all

    def __init__(
        self,
        tables: Sequence[Tensor],
        dims: Sequence[int],
        weight_types: Sequence[Named] | Named,
        pooling: Named = "sum",
        output_dtype: torch.dtype | Enum = torch.float16,
        bounds_check: Named = "warning",
        output_bits: int = 8,
        *,
        feature_table_map: Sequence[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        fp8_exponent_bits: int = FP8[0],
        fp8_exponent_bias: int = FP8[1],
    ) -> None:
        super().__init__()
        fp8, kinds = (
            arguments.fp8(fp8_exponent_bits, fp8_exponent_bias),
            arguments.kinds(weight_types, len(tables)),
        )
        described = arguments.tables(tables, listed("dims", dims), kinds, fp8)
        remappings = arguments.remappings(index_remapping, described)
        described = tuple(
            one._replace(mapped=0 if its is None else len(its))
            for one, its in zip(described, remappings, strict=True)
        )
        self._options = Options(
            described,
            arguments.feature_tables(feature_table_map, len(described)),
            arguments.pooling(pooling, described),
            *arguments.output(output_dtype, output_bits),
            arguments.bounds_check(bounds_check),
        )
        device, size = tables[0].device, layout.table_starts(described)[-1]
        self.register_buffer("weights", torch.zeros(size, dtype=torch.uint8, device=device))
        # Only for `load_state_dict`, which must not take another module's bytes for ours.
        self.register_buffer("specs", torch.tensor(self._specs(), device=device))
        self.register_buffer("counts", torch.zeros(2, dtype=torch.int64, device=device), persistent=False)
        for ours, given in zip(self.tables, tables, strict=True):
            ours.copy_(given[:, : ours.shape[1]])
        for place, remapping in zip(self.index_remapping, remappings, strict=True):
            if place is not None and remapping is not None:
                place.copy_(remapping)
        self._upload()

    @classmethod
    def from_float(
        cls, weights: Sequence[Tensor], weight_types: Sequence[Named] | Named, **options: Any
    ) -> Self:
        """Quantises each `[rows, dim]` matrix of `weights` row by row. `options` are the constructor's."""
        fp8 = arguments.fp8(
            options.get("fp8_exponent_bits", FP8[0]), options.get("fp8_exponent_bias", FP8[1])
        )
        each = enumerate(zip(weights, kinds := arguments.kinds(weight_types, len(weights)), strict=True))
        tables = [as_rows(f"weights[{number}]", matrix, kind, fp8) for number, (matrix, kind) in each]
        return cls(tables, [matrix.shape[1] for matrix in weights], kinds, **options)

    @classmethod
    def from_fbgemm(cls, module: torch.nn.Module, **options: Any) -> Self:
        """A copy of an `IntNBitTableBatchedEmbeddingBagsCodegen`. `options` replace its settings."""
        return cls(**fbgemm_module.as_arguments(module) | options)

    @property
    def tables(self) -> list[Tensor]:
        """Views of each table's rows, without padding."""
        return [
            self.weights[start : start + table.rows * table.row_bytes].view(table.rows, -1)[
                :, : table.used_bytes
            ]
            for table, start in self._placed()
        ]

    @property
    def index_remapping(self) -> list[Tensor | None]:
        """Views of each table's, if it has one."""
        ends = ((table, start + table.rows * table.row_bytes) for table, start in self._placed())
        return [
            self.weights[end : end + 4 * one.mapped].view(torch.int32) if one.mapped else None
            for one, end in ends
        ]

    @property
    def dims(self) -> list[int]:
        return [table.dim for table in self._options.tables]

    @property
    def output_dims(self) -> list[int]:
        """Those that lie side by side in a row of the output: one for each feature, if it is pooled."""
        return [table.dim for table in self._options.output_tables]

    @property
    def weight_types(self) -> list[str]:
        return [table.kind for table in self._options.tables]

    @property
    def feature_table_map(self) -> list[int]:
        return list(self._options.feature_tables)

    @property
    def bounds_check_warning(self) -> Tensor:
        """The bad indices and offsets of the last call."""
        return self.counts[:1]

    @property
    def bounds_check_total(self) -> Tensor:
        """Those of all calls. `zero_()` begins anew."""
        return self.counts[1:]

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """Bag `f * batch + b` is feature `f`'s for sample `b`, whose row has the features side by side."""
        buffers = buffers_of(self)
        tensors = buffers["weights"], buffers["counts"], indices, offsets
        pooled: Tensor = look_up(
            tensors if per_sample_weights is None else (*tensors, per_sample_weights), (self._options,)
        )
        return pooled

    if TYPE_CHECKING:  # a module's call is untyped
        __call__ = forward

    def extra_repr(self) -> str:
        options = self._options
        output = f"int{options.output_bits}" if options.output_bits else options.output_dtype
        return (
            f"{len(options.tables)} tables of {'/'.join(dict.fromkeys(self.weight_types))}, "
            f"{sum(self.output_dims)} columns, pooling={options.pooling}, output={output}, "
            f"bounds_check={options.bounds_check}"
        )

    def after_conversion(self) -> None:
        """`to_empty` loses the values of buffers."""
        self.specs = torch.tensor(self._specs(), device=self.weights.device)
        if self._was_meta:
            self.counts.zero_()
        self._upload()

    def why_not_loadable(self, state_dict: Mapping[str, Any], prefix: str) -> str | None:
        stored, ours = state_dict.get(f"{prefix}specs"), self._specs()
        if stored is None or stored.is_meta or stored.tolist() == ours:
            return None
        return f"{prefix}specs: the stored tables' {_SPECS} are {stored.tolist()}, not {ours}"

    def _upload(self) -> None:
        """Tells the device of the tables now, so that the first call need not wait for that."""
        self._was_meta = self.weights.is_meta
        if self.weights.is_cuda and not is_traced(self.weights):
            self._options.on_device(self.weights.device)

    def _placed(self) -> Iterator[tuple[Table, int]]:
        return zip(self._options.tables, layout.table_starts(self._options.tables), strict=False)

    def _specs(self) -> list[list[int]]:
        """The columns for FP8 and remapping are there only if some table needs them."""
        tables = self._options.tables
        return [list(table[: None if any(any(one[3:]) for one in tables) else 3]) for table in tables]
