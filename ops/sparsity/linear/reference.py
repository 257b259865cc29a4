"""What each variant of `op=sparse_linear` computes, in plain torch and a wider dtype."""

import torch
from torch import Tensor
from torch.nn import functional

from ops.sparsity.linear import codes
from ops.sparsity.reference import wider


def two_of_four(weight: Tensor, ties_to_last: bool = False) -> Tensor:
    whole = functional.pad(weight, (0, -weight.shape[1] % 4))
    groups = whole.reshape(-1, 4)
    order = groups.abs().argsort(dim=1, descending=not ties_to_last, stable=True)
    dropped = order[:, :2] if ties_to_last else order[:, 2:]
    return groups.scatter(1, dropped, 0).view_as(whole)[:, : weight.shape[1]]


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, *unused: object) -> Tensor:
    return product(x.dtype, x, weight, bias)


def pruned(x: Tensor, weight: Tensor, bias: Tensor | None, sparse: Tensor) -> Tensor:
    return product(x.dtype, x, sparse, bias)


def int8(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    quantized = codes.of_weight(two_of_four(weight, ties_to_last=True), 8, weight.shape[1])
    return product(x.dtype, torch.mul(*codes.of_input(x)), torch.mul(*quantized), bias)


def int4(x: Tensor, weight: Tensor, bias: Tensor | None, group_size: int) -> Tensor:
    signed, scales = codes.of_weight(two_of_four(weight, ties_to_last=True), 4, group_size)
    return product(x.dtype, x, signed * scales.repeat_interleave(group_size, 1)[:, : weight.shape[1]], bias)


def product(dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
    return functional.linear(*(operand.to(wider(dtype)) for operand in operands if operand is not None))
