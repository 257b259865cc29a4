"""What the module computes, in float64. It shares no arithmetic with the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pooled(
    tables: Sequence[Tensor],
    dims: Sequence[int],
    weight_types: Sequence[str],
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None = None,
    pooling: str = "sum",
    *output_options: object,
) -> Tensor:
    """The exact result, before it is narrowed or quantised."""
    bounds, _ = repaired(offsets.tolist(), len(indices))
    batch, results = (len(bounds) - 1) // len(tables), []
    for number, (table, dim, kind) in enumerate(zip(tables, dims, weight_types, strict=True)):
        own = bounds[number * batch : (number + 1) * batch + 1]
        lengths = torch.tensor(own, device=table.device).diff()
        chosen = indices[own[0] : own[-1]].long()
        kept = chosen != -1
        chosen = chosen[kept]
        rows = values(table[torch.where((chosen >= 0) & (chosen < len(table)), chosen, 0)], dim, kind)
        if per_sample_weights is not None:
            rows *= per_sample_weights[own[0] : own[-1]][kept, None]
        sums = rows.new_zeros(batch, dim).index_add_(0, torch.repeat_interleave(lengths)[kept], rows)
        results.append(sums / lengths.clamp(min=1)[:, None] if pooling == "mean" else sums)
    return torch.cat(results, 1)


def repaired(offsets: list[int], count: int) -> tuple[list[int], int]:
    """The offsets as FBGEMM repairs them, and the warnings that it counts for that."""
    offsets, warnings = [*offsets[:-1], count], int(offsets[-1] != count)
    for bag in range(len(offsets) - 1):
        if not 0 <= offsets[bag] <= offsets[bag + 1] <= count:
            offsets[bag] = min(max(offsets[bag], 0), count)
            offsets[bag + 1] = min(max(offsets[bag + 1], offsets[bag]), count)
            warnings += 1
    return offsets, warnings


def values(rows: Tensor, dim: int, kind: str) -> Tensor:
    """The weights that a table's rows hold."""
    if kind == "fp8":  # FBGEMM's default format differs from torch's only where that has NaN
        found = rows[:, :dim].contiguous().view(torch.float8_e4m3fn).double()
        return found.where(~found.isnan(), torch.where(rows[:, :dim] < 128, 480.0, -480.0))
    if kind.startswith("fp"):
        return _floats(rows, dim, torch.float16 if kind == "fp16" else torch.float32)
    bits, header = int(kind[3:]), _floats(rows, 2, torch.float16)
    places = torch.arange(dim, device=rows.device) * bits
    codes = (rows[:, 4 + places // 8] >> (places % 8).to(torch.uint8)) & (2**bits - 1)
    return torch.addcmul(header[:, 1:], codes, header[:, :1])


def _floats(rows: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    floats = torch.empty(len(rows), count, dtype=dtype, device=rows.device)
    floats.view(torch.uint8).copy_(rows[:, : count * dtype.itemsize])
    return floats.double()
