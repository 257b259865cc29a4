"""Makes a table's rows from floats, and tells them from the rows of `quantize_rowwise`."""

import torch
from torch import Tensor

from ops.backend.runtime.checks import FLOATS, dense
from ops.backend.runtime.graphs import concatenated, is_traced
from ops.embeddings.bags.layout import Table

# Rows that are converted at a time, which bounds its temporary memory.
_CONVERTED_ROWS = 1 << 14
_SAMPLED_ROWS = 1024


def has_scales_last(table: Tensor, described: Table) -> bool:
    """Whether each row is codes and then a sound scale and bias, and some row does not begin with those."""

    def are_sound(header: Tensor, dtype: torch.dtype) -> bool:
        pairs = header.flatten().clone().view(dtype).view(-1, 2)
        return bool(pairs.isfinite().all() and (pairs[:, 0] >= 0).all())

    _, dim, bits, *_ = described
    last, codes = (torch.float32, dim) if bits == 8 else (torch.float16, -(-dim * bits // 16) * 2)
    if not described.header_bytes or is_traced(table) or table.shape[1] != codes + 2 * last.itemsize:
        return False
    rows = table[:: -(-len(table) // _SAMPLED_ROWS)].cpu()
    return are_sound(rows[:, codes:], last) and not are_sound(rows[:, :4], torch.float16)


def as_rows(name: str, matrix: Tensor, kind: str, fp8: tuple[int, int]) -> Tensor:
    with torch.no_grad():
        if dense(name, matrix, FLOATS, traceable=True).ndim != 2 or not matrix.numel():
            raise ValueError(f"{name} must be a matrix that is not empty, not of shape {list(matrix.shape)}")
        table = Table.of(len(matrix), matrix.shape[1], kind, fp8)
        return torch.cat([_converted(name, some, table) for some in matrix.split(_CONVERTED_ROWS)])


def _converted(name: str, matrix: Tensor, table: Table) -> Tensor:
    """FBGEMM's N-bit rule, with the scale and bias moved to the front."""
    values, bits = matrix.float(), table.bits
    if not table.header_bytes:
        stored = values.to(torch.float16 if bits == 16 else torch.float32)
    else:
        bias, top = values.amin(1, keepdim=True).half(), values.new_full([1], 2**bits - 1)
        scale = ((values.amax(1, keepdim=True) - bias) / top).half()
        stored = concatenated([scale.masked_fill(scale == 0, 1), bias], 1)
    if not is_traced(stored) and not stored.isfinite().all():
        raise ValueError(f"{name} has values that are not finite, or are too large for {table.kind}")
    if table.exponent_bits:
        return _as_float8(values, table)
    if bits > 8:
        return stored.flatten().clone().view(torch.uint8).view(len(matrix), -1)
    codes = (
        ((values - bias) * stored[:, :1].float().reciprocal()).round().clamp(0, 2**bits - 1).to(torch.uint8)
    )
    each = 8 // bits
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % each)).unflatten(1, (-1, each))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return torch.cat([stored.view(torch.uint8), (codes << shifts).sum(2, dtype=torch.uint8)], 1)


def float8_sizes(exponent_bits: int, bias: int) -> list[float]:
    """The value of each code that has no sign."""
    steps = 2 ** (7 - exponent_bits)
    pairs = (divmod(code, steps) for code in range(128))
    return [
        (fraction / steps + bool(exponent)) * 2.0 ** (max(exponent, 1) - bias) for exponent, fraction in pairs
    ]


def _as_float8(values: Tensor, table: Table) -> Tensor:
    """To the nearest code, ties to even. As in FBGEMM, what is too large gets the largest."""
    sizes = values.new_tensor(float8_sizes(table.exponent_bits, table.exponent_bias))
    middles, given = sizes[:-1] / 2 + sizes[1:] / 2, values.abs().contiguous()
    down, up = (torch.bucketize(given, middles, right=right, out_int32=True) for right in (False, True))
    return (torch.where(down % 2 == 0, down, up) + 128 * values.signbit()).to(torch.uint8)
