"""What the operators compute, step by step, in NumPy. It shares no arithmetic with the kernels."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]
Singles = NDArray[np.float32]


def quantize(x: Tensor, dims: Sequence[int], bits: int) -> Tensor:
    values = x.float().numpy(force=True)
    with np.errstate(all="ignore"):
        tables = [_quantize(values[:, a:b], bits) for a, b in _ranges(dims)]
    return torch.from_numpy(np.concatenate([np.zeros((len(x), 0), np.uint8), *tables], 1)).to(x.device)


def restore(packed: Tensor, dims: Sequence[int], bits: int, dtype: torch.dtype) -> Tensor:
    stored, widths = packed.cpu().numpy(), [code_bytes(dim, bits) + (8 if bits == 8 else 4) for dim in dims]
    with np.errstate(all="ignore"):
        tables = [
            _restore(stored[:, a:b], dim, bits) for dim, (a, b) in zip(dims, _ranges(widths), strict=True)
        ]
    values = np.concatenate([np.zeros((len(packed), 0), np.float32), *tables], 1)
    return torch.from_numpy(values).to(dtype).to(packed.device)


def code_bytes(dim: int, bits: int) -> int:
    multiple = {8: 1, 4: 4, 2: 8}[bits]
    return (dim + -dim % multiple) * bits // 8


def _ranges(widths: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(widths, initial=0)))


def _quantize(values: Singles, bits: int) -> Bytes:
    rows, dim = values.shape
    low = np.fmin.reduce(values, 1, keepdims=True, initial=np.inf if dim else 0)
    high = np.fmax.reduce(values, 1, keepdims=True, initial=-np.inf if dim else 0)
    top = np.float32(2**bits - 1)
    if bits == 8:
        bias, scale, multiplier = low, (high - low) / top, top / (high - low + np.float32(1e-8))
    else:
        bias = low.astype(np.float16)
        scale = ((high - bias) / top).astype(np.float16)
        scale[scale == 0] = 1
        multiplier = 1 / scale.astype(np.float32)
    codes = np.nan_to_num(np.rint((values - bias) * multiplier)).clip(0, top).astype(np.uint8)

    packed, each = np.zeros((rows, code_bytes(dim, bits)), np.uint8), 8 // bits
    for place in range(each):
        some = codes[:, place::each]
        packed[:, : some.shape[1]] |= some << place * bits
    return np.concatenate([packed, scale.view(np.uint8), bias.view(np.uint8)], 1)


def _restore(stored: Bytes, dim: int, bits: int) -> Singles:
    trailer = stored[:, code_bytes(dim, bits) :].copy().view(np.float32 if bits == 8 else np.float16)
    places = np.arange(dim) * bits
    codes = (stored[:, places // 8] >> (places % 8).astype(np.uint8)) & (2**bits - 1)
    restored: Singles = (codes * trailer[:, :1].astype(np.float64) + trailer[:, 1:]).astype(np.float32)
    return restored
