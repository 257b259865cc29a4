"""2:4 weights of 8 or 4 bits. The parts are the kept codes, their positions and the scales.

The first two are laid out as in `ops.sparsity.layout`. A byte of int4 is one group, plus 8, low nibble first.
The scales have a row for each run of inputs, and a column for each padded output.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ops.sparsity import matrix
from ops.sparsity.layout import padded
from ops.sparsity.linear import codes, semi
from ops.sparsity.linear.stored import StoragePlan, Stored, Unconvertible
from ops.sparsity.product import why_dense

_ZERO = 8


def pruned(weight: Tensor) -> Tensor:
    """The largest two of each group. Among equals the higher index wins, as it does in torchao."""
    cols = weight.shape[1]
    backwards = functional.pad(weight, (0, -cols % 4)).flip(1)
    return matrix.masked(matrix.pattern_of(backwards, semi.LARGEST_IN_ROWS), backwards).flip(1)[:, :cols]


def store(weight: Tensor, size: int) -> Stored:
    """A `size` of 0 means int8, with a scale for each row."""
    if not weight.isfinite().all():
        raise Unconvertible("its weight has a NaN or an infinity, which cannot be quantised")
    signed, scales = codes.of_weight(pruned(weight), 4 if size else 8, size or max(weight.shape[1], 1))
    return of_codes(signed, scales, size, weight.dtype)


def of_codes(signed: Tensor, scales: Tensor, size: int, dtype: torch.dtype) -> Stored:
    """`signed` is 2:4, and both are as `codes` gives them."""
    rows, cols = signed.shape
    values, positions = semi.split(semi.compressed(signed.half())[0])
    kept = values.to(torch.int8)
    if size:
        low, high = (kept + _ZERO).view(torch.uint8).view(-1, 2).unbind(1)
        kept = low | high << 4
    scales = functional.pad(scales, (0, 0, 0, padded(rows) - rows)).t().contiguous()
    return Stored("int4" if size else "int8", (rows, cols), dtype, size, (kept, positions, scales))


def plan(stored: Stored) -> StoragePlan:
    (rows, cols), size = stored.shape, stored.size
    groups = padded(rows) * padded(cols) // 4
    kept = ((groups,), torch.uint8) if size else ((2 * groups,), torch.int8)
    return [
        kept,
        ((groups // 4,), torch.int16),
        ((-(-cols // (size or max(cols, 1))), padded(rows)), torch.float32),
    ]


def check(stored: Stored) -> None:
    semi.check_positions(stored.parts[1])


def dense(stored: Stored) -> Tensor:
    return semi.dense(_restored(stored, stored.dtype))


def linear(x: Tensor, stored: Stored, bias: Tensor | None) -> Tensor:
    dtype = x.dtype
    if stored.kind == "int8":
        signed, scales = codes.of_input(x)
        x = _narrowed(signed * scales, torch.float32 if why_dense(x.device, dtype) else dtype)
    return semi.linear(x, _restored(stored, x.dtype), None if bias is None else bias.to(x.dtype)).to(dtype)


def fallback(device: torch.device, dtype: torch.dtype) -> str:
    made = "the dense weight" if why_dense(device, dtype) else "a 2:4 weight of floats"
    return f"it falls back to making {made} at each call"


def _restored(stored: Stored, dtype: torch.dtype) -> Stored:
    (kept, positions, scales), (rows, cols) = stored.parts, stored.shape
    scales = scales.t()
    if stored.size:
        kept = torch.stack([kept & 15, kept >> 4], 1).view(torch.int8) - _ZERO
        scales = scales.repeat_interleave(stored.size // 2, 1)[:, : padded(cols) // 2]
    values = kept.view(padded(rows), padded(cols) // 2).float()
    values[:, : scales.shape[1] if stored.size else None].mul_(scales)  # the padding's codes are 0
    return semi.joined(_narrowed(values, dtype), positions, stored.shape)


def _narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A restored value can be a step larger than the largest original."""
    return values.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
