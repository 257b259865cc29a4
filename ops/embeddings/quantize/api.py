"""The public functions and their argument checks."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from ops.backend.runtime.checks import dense, integer, kernels_for, listed, one_of
from ops.backend.runtime.plans import MOST_BATCHES, CallPlan, allocator, planned
from ops.embeddings.quantize.layout import BITS, DTYPES, MOST_DIM, packed_bytes, starts, trailer_bytes

# None stands for one table, as wide as the rows.
Dims = tuple[int, ...] | None


def quantize_rowwise(x: Tensor, bits: int = 8) -> Tensor:
    """Quantises each row of `x`, of shape `[..., D]`, between its own minimum and maximum.

    A row becomes its codes, then its scale and bias: float32 at 8 bits (`D + 8` bytes), and float16 at 4 and
    2 bits, where the codes are padded with zeros to an even number of bytes. These are the bytes of FBGEMM's
    CPU operators.
    """
    return _quantize((x,), (None, bits))


def dequantize_rowwise(
    packed: Tensor, bits: int = 8, dtype: torch.dtype = torch.float32, dim: int | None = None
) -> Tensor:
    """Restores the result of `quantize_rowwise` as `code * scale + bias`. `dim` cuts off any padding."""
    return _dequantize((packed,), (None, bits, dtype, dim))


def quantize_tables(x: Tensor, dims: Sequence[int], bits: int = 8) -> Tensor:
    """Like `quantize_rowwise`, for rows of `sum(dims)` values: each table's part is quantised by itself."""
    return _quantize((x,), (_as_tuple(dims), bits))


def dequantize_tables(
    packed: Tensor, dims: Sequence[int], bits: int = 8, dtype: torch.dtype = torch.float16
) -> Tensor:
    """Restores the result of `quantize_tables`."""
    return _dequantize((packed,), (_as_tuple(dims), bits, dtype, None))


def _as_tuple(dims: Iterable[int]) -> tuple[int, ...]:
    return tuple(dims if type(dims) in (list, tuple) else listed("dims", dims))


def _plan_quantize(tensors: tuple[Tensor], dims: Dims, bits: int) -> CallPlan[Tensor]:
    x, bits = dense("x", tensors[0], DTYPES), one_of("bits", bits, BITS)
    dims, width = _packed_sizes(x, dims, bits)
    return _plan(x, dims, bits, torch.uint8, width)


def _plan_dequantize(
    tensors: tuple[Tensor], dims: Dims, bits: int, dtype: torch.dtype, dim: int | None
) -> CallPlan[Tensor]:
    packed, bits = dense("packed", tensors[0], (torch.uint8,)), one_of("bits", bits, BITS)
    dims = _restored_dims(packed, dims, bits, dim)
    return _plan(packed, dims, bits, one_of("dtype", dtype, DTYPES), sum(dims))


def _traced_quantize(tensors: tuple[Tensor], dims: Dims, bits: int) -> Tensor:
    x, bits = dense("x", tensors[0], DTYPES, traceable=True), one_of("bits", bits, BITS)
    return cast(Tensor, torch.ops.opsweep.quantize(x, dims and _checked(dims), bits))


def _traced_dequantize(
    tensors: tuple[Tensor], dims: Dims, bits: int, dtype: torch.dtype, dim: int | None
) -> Tensor:
    packed, bits = dense("packed", tensors[0], (torch.uint8,), traceable=True), one_of("bits", bits, BITS)
    dtype, dim = one_of("dtype", dtype, DTYPES), None if dim is None else integer("dim", dim, 0)
    return cast(Tensor, torch.ops.opsweep.dequantize(packed, dims and _checked(dims), bits, dtype, dim))


def _packed_sizes(x: Tensor, dims: Dims, bits: int) -> tuple[tuple[int, ...], int]:
    """The tables' dimensions, and the bytes of a row."""
    width = _width("x", x)
    dims = (width,) if dims is None else _checked(dims)
    if sum(dims) != width:
        raise ValueError(f"dims add up to {sum(dims)}, but x has {width} columns")
    return dims, sum(packed_bytes(dim, bits) for dim in dims)


def _restored_dims(packed: Tensor, dims: Dims, bits: int, dim: int | None) -> tuple[int, ...]:
    width = _width("packed", packed)
    if dims is not None:
        dims, source = _checked(dims), "these dims need"
    elif dim is not None:
        dims, source = (integer("dim", dim, 0),), f"dim={dim} needs"
    else:
        dims, source = (max(width - trailer_bytes(bits), 0) * 8 // bits,), "the nearest whole row has"
    if (needed := sum(packed_bytes(dim, bits) for dim in dims)) != width:
        raise ValueError(f"packed has {width} bytes in a row, but at {bits} bits {source} {needed}")
    return dims


def _width(name: str, tensor: Tensor) -> int:
    if tensor.ndim < 2:
        raise ValueError(f"{name} must have two dimensions or more, not {tensor.ndim}")
    return tensor.shape[-1]


def _checked(dims: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(integer("each of dims", dim, 0) for dim in dims)


def _plan(
    given: Tensor, dims: tuple[int, ...], bits: int, dtype: torch.dtype, width: int
) -> CallPlan[Tensor]:
    """Makes rows of `width` elements of `dtype` from those of `given`, in either direction."""
    if max(dims, default=0) > MOST_DIM:
        raise ValueError(f"a table's dimension may be at most {MOST_DIM}, not {max(dims)}")
    device, restoring = given.device, dtype != torch.uint8
    kernels = kernels_for("ops.embeddings.quantize", device)
    # A column slice is read where it lies. Any other view is copied first.
    direct = given.ndim == 2 and given.stride(1) == 1
    given_width = given.shape[-1]
    stride = given.stride(0) if direct else given_width
    strides = (width, stride) if restoring else (stride, width)
    uniform = len(set(dims)) == 1
    places = (
        (0, dims[0], packed_bytes(dims[0], bits))
        if uniform
        else (starts(dims, bits, device).data_ptr(), -1, 0)
    )
    form = restoring, dtype if restoring else given.dtype, bits
    settings = *strides, len(dims), *places
    launcher = functools.lru_cache(MOST_BATCHES)(
        functools.partial(kernels.launcher, form, device, dims, settings)
    )
    empty, row_major, most_rows = allocator(device), (max(width, 1), 1), (2**31 - 1) // max(len(dims), 1)

    def on_rows(source: Tensor) -> Tensor:
        rows = source.shape[0]
        if rows > most_rows:
            raise ValueError(f"rows times tables must be under 2^31, and is {rows} * {len(dims)}")
        result = empty((rows, width), row_major, dtype)
        if rows and width:
            address = source.data_ptr()
            launcher(rows, address % 16)(address, result.data_ptr())
        return result

    def on_any(source: Tensor) -> Tensor:
        leading = source.shape[:-1]
        return on_rows(source.contiguous().view(math.prod(leading), given_width)).view(*leading, width)

    return on_rows if direct else on_any


_quantize = planned(_plan_quantize, batched=[0], strided=True, traced=_traced_quantize)
_dequantize = planned(_plan_dequantize, batched=[0], strided=True, traced=_traced_dequantize)
