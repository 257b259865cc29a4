"""The sizes of quantised rows, and where each table lies in a row of several."""

import functools
import itertools

import torch
from torch import Tensor

BITS = (8, 4, 2)
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Kernels index a table's row with 32 bits.
MOST_DIM = 2**28


def trailer_bytes(bits: int) -> int:
    """The scale and the bias: float32 at 8 bits, and float16 below."""
    return 8 if bits == 8 else 4


def packed_bytes(dim: int, bits: int) -> int:
    """Below 8 bits, the codes are padded to an even number of bytes."""
    return (dim if bits == 8 else -(-dim * bits // 16) * 2) + trailer_bytes(bits)


@functools.cache  # for good, since a captured graph may still read it
def starts(dims: tuple[int, ...], bits: int, device: torch.device) -> Tensor:
    """The first column and the first byte of each table, and then those after the last."""
    columns = itertools.accumulate(dims, initial=0)
    offsets = itertools.accumulate((packed_bytes(dim, bits) for dim in dims), initial=0)
    return torch.tensor(list(zip(columns, offsets, strict=True)), dtype=torch.int64, device=device)
