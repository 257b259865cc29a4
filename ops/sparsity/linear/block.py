"""Block-sparse weights. The parts are those of BSR, with each block transposed: values, starts, columns."""

import torch
from torch import Tensor
from torch.nn import functional

from ops.sparsity.linear.stored import StoragePlan, Stored, damaged


def blocks_of(weight: Tensor, size: int) -> Tensor:
    """`(down, across, size, size)`, with the sides padded."""
    rows, cols = weight.shape
    whole = functional.pad(weight, (0, -cols % size, 0, -rows % size))
    return whole.reshape(len(whole) // size, size, whole.shape[1] // size, size).transpose(1, 2)


def kept(weight: Tensor, size: int, sparsity: float | None) -> Tensor:
    """For each element, whether its block is outside that share with the least norms, or else not empty."""
    norms = torch.linalg.vector_norm(blocks_of(weight, size), dim=(2, 3), dtype=torch.float32)
    ranks = norms.flatten().argsort(descending=True, stable=True).argsort().view_as(norms)
    flags: Tensor = (
        norms != 0 if sparsity is None else ranks < norms.numel() - round(sparsity * norms.numel())
    )
    rows, cols = (torch.arange(side, device=weight.device) // size for side in weight.shape)
    return flags[rows][:, cols]


def store(weight: Tensor, size: int) -> Stored:
    blocks = blocks_of(weight, size)
    filled = (blocks != 0).any(3).any(2)
    starts, columns = functional.pad(filled.sum(1).cumsum(0), (1, 0)), filled.nonzero()[:, 1].clone()
    parts = blocks[filled].mT.contiguous(), starts, columns
    return Stored("block", (len(weight), weight.shape[1]), weight.dtype, size, parts)


def plan(stored: Stored) -> StoragePlan:
    size, count = stored.size, stored.parts[2].numel()
    strips = -(-stored.shape[0] // size)
    return [((count, size, size), stored.dtype), ((strips + 1,), torch.int64), ((count,), torch.int64)]


def check(stored: Stored) -> None:
    _, starts, columns = stored.parts
    inside = (columns >= 0) & (columns < -(-stored.shape[1] // stored.size))
    if starts[0] != 0 or starts[-1] != len(columns) or (starts.diff() < 0).any() or not inside.all():
        raise damaged("it has a block out of range")


def dense(stored: Stored) -> Tensor:
    (values, starts, columns), (rows, cols), size = stored.parts, stored.shape, stored.size
    down, across = len(starts) - 1, -(-cols // size)
    whole = values.new_zeros(down, size, across, size)
    whole[torch.repeat_interleave(starts.diff(), output_size=len(columns)), :, columns] = values.mT
    return whole.view(down * size, across * size)[:rows, :cols].contiguous()


def linear(x: Tensor, stored: Stored, bias: Tensor | None) -> Tensor:
    return functional.linear(x, dense(stored), bias)


def fallback(device: torch.device, dtype: torch.dtype) -> str:
    return "it falls back to making the dense weight at each call"
