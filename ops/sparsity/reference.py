"""The definitions, in plain torch. They share nothing with the kernels."""

import torch
from torch import Tensor
from torch.nn import functional


def tiles(x: Tensor, fill: float = 0) -> Tensor:
    """A row of 16 for each 4x4 tile."""
    rows, cols = x.shape
    x = functional.pad(x, (0, -cols % 4, 0, -rows % 4), value=fill)
    return x.reshape(len(x) // 4, 4, x.shape[1] // 4, 4).transpose(1, 2).reshape(-1, 16)


def mask(x: Tensor, algo: str = "") -> Tensor:
    """Which elements are kept. NaN ranks highest, and among equals the lower index wins."""
    rows, cols = x.shape
    scores = (x.abs() if "abs" in algo else x).detach()
    scores = tiles(scores.masked_fill(scores.isnan(), torch.nan) + 0.0, -torch.inf)
    order = scores.argsort(dim=1, descending=True, stable=True)
    if algo == "causal1122":
        order = order.gather(1, (order // 4).argsort(dim=1, stable=True))
    # Those that the matrix lacks tie with minus infinity, and take no room.
    present = tiles(torch.ones_like(x, dtype=torch.bool))
    row_room, col_room = (torch.full((len(order), 4), 2, dtype=torch.int8, device=x.device) for _ in range(2))
    row_room[:, :2] -= int(algo == "causal1122")
    col_room += 2 * ("notranspose" in algo)
    kept = torch.zeros_like(present)
    for cell in order.split(1, 1):
        row, col = cell // 4, cell % 4
        taken = present.gather(1, cell) & (row_room.gather(1, row) > 0) & (col_room.gather(1, col) > 0)
        kept.scatter_(1, cell, taken)
        row_room.scatter_add_(1, row, -taken.to(torch.int8))
        col_room.scatter_add_(1, col, -taken.to(torch.int8))
    down, across = -(-rows // 4), -(-cols // 4)
    return kept.view(down, across, 4, 4).transpose(1, 2).reshape(4 * down, 4 * across)[:rows, :cols]


def sparsify(x: Tensor, algo: str = "") -> Tensor:
    return x.where(mask(x, algo), 0)


def wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize == 2 else torch.float64
