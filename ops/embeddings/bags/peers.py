"""FBGEMM's inference module, as a rival."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case, chosen
from ops.backend.runtime.fbgemm import why_unavailable
from ops.embeddings.bags import bench
from ops.embeddings.bags.layout import Table

_OUTPUTS = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16", torch.uint8: "INT8"}
_MODULES = (
    "split_embedding_configs",
    "split_table_batched_embeddings_ops_common",
    "split_table_batched_embeddings_ops_inference",
)
_MOST_CUDA_ROW_BYTES = {2: 1024, 4: 2048, 8: 4096, 16: 8192, 32: 8192}


def fbgemm(case: Case, *args: Any) -> Callable[[], Tensor]:
    given = bench.Arguments(*args)
    bags = module(
        given.tables,
        given.dims,
        given.weight_types,
        given.pooling,
        given.output_dtype,
        case.shape["bounds_check"],
    )
    return functools.partial(bags, given.indices, given.offsets, given.per_sample_weights)


def skip(case: Case) -> str | None:
    if reason := why_unsupported(bench.described_tables(case), bench.output_bits(case), case.device):
        return reason
    checks = chosen(case, "bounds_check", bench.BOUNDS_MODES) != "none"
    if checks and not hasattr(torch.ops.fbgemm, "bounds_check_indices"):
        return "this FBGEMM lacks its training libraries, which hold its bounds check"
    return None


def module(
    tables: Sequence[Tensor],
    dims: Sequence[int],
    weight_types: Sequence[str],
    pooling: str,
    output_dtype: torch.dtype,
    bounds_check: str,
    **more: Any,
) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

    device, specs, weights = tables[0].device, [], []
    place = common.EmbeddingLocation.HOST if device.type == "cpu" else common.EmbeddingLocation.DEVICE
    for table, dim, kind in zip(tables, dims, weight_types, strict=True):
        header = Table.of(len(table), dim, kind).header_bytes
        specs.append(("", len(table), dim, SparseType[kind.upper()], place))
        weights.append((table[:, header:], table[:, :header] if header else None))
    bags = IntNBitTableBatchedEmbeddingBagsCodegen(
        specs,
        pooling_mode=common.PoolingMode[pooling.upper()],
        device=device,
        bounds_check_mode=common.BoundsCheckMode[bounds_check.upper()],
        output_dtype=SparseType[_OUTPUTS[output_dtype]],
        **more,
    )
    bags.initialize_weights()
    # Its own `assign_embedding_weights` wants rows that already have its padding.
    for (codes, header), (given_codes, given_header) in zip(
        bags.split_embedding_weights(), weights, strict=True
    ):
        codes[:, : given_codes.shape[1]] = given_codes
        if header is not None:
            header.copy_(given_header)
    return bags


def why_unsupported(tables: Sequence[Table], output_bits: int, device: torch.device) -> str | None:
    if output_bits == 4:
        return "FBGEMM has no fused INT4 output"
    if output_bits and device.type == "cpu":
        return "FBGEMM has fused INT8 output on CUDA alone"
    if any(table.dim * table.bits % 8 for table in tables):
        return "FBGEMM needs rows of whole bytes"
    if device.type == "cuda":
        if any(table.dim % 4 for table in tables):
            return "on CUDA, FBGEMM needs dimensions that are multiples of 4"
        if output_bits and any(table.dim * table.bits % 32 for table in tables):
            return "FBGEMM's fused output counts padding in a row's range unless the row fills its last word"
        if any(table.row_bytes > _MOST_CUDA_ROW_BYTES[table.bits] for table in tables):
            return "the rows are too wide for FBGEMM on CUDA"
    return why_unavailable(device, modules=_MODULES)
