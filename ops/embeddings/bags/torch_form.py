"""The module in plain torch, for indices and offsets that are in bounds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ops.embeddings.bags.layout import FP8, HEADER_BYTES, WEIGHT_BITS
from ops.embeddings.bags.rows import float8_sizes
from ops.embeddings.quantize import torch_form


def pooled(
    tables: Sequence[Tensor],
    dims: Sequence[int],
    weight_types: Sequence[str],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling: str,
    output_dtype: torch.dtype,
    output_bits: int,
) -> Tensor:
    """It restores the rows that each table is asked for, and pools those."""
    batch, results = (len(offsets) - 1) // len(tables), []
    bounds = offsets[:: max(batch, 1)].tolist() if batch else [0] * (len(tables) + 1)
    weights = (indices != -1) * (1.0 if per_sample_weights is None else per_sample_weights)
    for number, (table, dim, kind) in enumerate(zip(tables, dims, weight_types, strict=True)):
        own, bits = slice(*bounds[number : number + 2]), WEIGHT_BITS[kind]
        starts = offsets[number * batch : (number + 1) * batch + 1] - own.start
        rows = table.index_select(0, indices[own].clamp(min=0))
        if kind == "fp8":
            sizes = torch.tensor(float8_sizes(*FP8), device=rows.device)
            sums = _pool(torch.cat([sizes, -sizes])[rows[:, :dim].long()], starts, weights[own])
        elif bits > 8:
            sums = _pool(
                _floats(rows, dim, torch.float16 if bits == 16 else torch.float32), starts, weights[own]
            )
        else:
            scale, bias = _floats(rows, 2, torch.float16).split(1, 1)
            codes = torch_form.unpack(rows[:, HEADER_BYTES:], dim, bits)
            sums = _pool(torch.addcmul(bias, codes, scale), starts, weights[own])
        results.append(sums / starts.diff().clamp(min=1)[:, None] if pooling == "mean" else sums)
    if output_dtype == torch.uint8:
        return torch_form.quantize(torch.cat(results, 1), dims, output_bits)
    return torch.cat([sums.to(output_dtype) for sums in results], 1)


def _floats(rows: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return rows[:, : count * dtype.itemsize].flatten().clone().view(dtype).view(-1, count).float()


def _pool(rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    every = torch.arange(len(rows), dtype=starts.dtype, device=rows.device)
    return torch.nn.functional.embedding_bag(
        every, rows, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
