"""Both directions as torch's operators, which a trace records."""

import torch
from torch import Tensor

from ops.backend.runtime.graphs import constants, operator_kernel
from ops.embeddings.quantize import api


@torch.library.custom_op("opsweep::quantize", mutates_args=())
@operator_kernel
def quantize(x: Tensor, dims: list[int] | None, bits: int) -> Tensor:
    return api._quantize((x,), (_ints(dims), bits))


@quantize.register_fake
def _(x: Tensor, dims: list[int] | None, bits: int) -> Tensor:
    _, width = api._packed_sizes(x, _ints(dims), int(bits))
    return x.new_empty(*x.shape[:-1], width, dtype=torch.uint8)


@torch.library.custom_op("opsweep::dequantize", mutates_args=())
@operator_kernel
def dequantize(
    packed: Tensor, dims: list[int] | None, bits: int, dtype: torch.dtype, dim: int | None
) -> Tensor:
    return api._dequantize((packed,), (_ints(dims), bits, dtype, dim))


@dequantize.register_fake
def _(packed: Tensor, dims: list[int] | None, bits: int, dtype: torch.dtype, dim: int | None) -> Tensor:
    width = sum(api._restored_dims(packed, _ints(dims), int(bits), dim))
    return packed.new_empty(*packed.shape[:-1], width, dtype=dtype)


def _ints(dims: list[int] | None) -> tuple[int, ...] | None:
    return None if dims is None else constants(dims)
