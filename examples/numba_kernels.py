"""A Numba kernel of your own, which op/row_norm.yaml names."""

import math

import numba
import numpy as np
import torch


@numba.njit(parallel=True, fastmath=True)
def _row_norm(x: np.ndarray, out: np.ndarray) -> None:
    for row in numba.prange(x.shape[0]):
        total = x.dtype.type(0)
        for column in range(x.shape[1]):
            total += x[row, column] * x[row, column]
        out[row] = math.sqrt(total)


def row_norm(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape[0])
    _row_norm(x.numpy(), out.numpy())
    return out
