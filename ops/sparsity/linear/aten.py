"""Sparse layers with the signatures of torch's `mm` and `addmm`, as impls of a captured step."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ops.backend.case import Case, skip_without_compiler
from ops.sparsity.linear import bench, configs, reference

_GROUP_SIZE = configs.Int4SemiSparseConfig().group_size


def converted(case: Case, *operands: Tensor, format: str) -> Callable[[], Tensor]:
    x, weight, bias = _parts(operands)
    weight = reference.two_of_four(weight) if format == "semi" else weight
    return functools.partial(bench.converted(weight.contiguous(), bias, bench.config(format, _GROUP_SIZE)), x)


def expected(*operands: Tensor, format: str) -> Tensor:
    x, weight, bias = _parts(operands)
    if format == "semi":
        return reference.pruned(x, weight, bias, reference.two_of_four(weight))
    return (
        reference.int8(x, weight, bias) if format == "int8" else reference.int4(x, weight, bias, _GROUP_SIZE)
    )


def skip(case: Case) -> str | None:
    """A linear layer multiplies by the transpose of its weight."""
    shape = case.shape
    inner, outer = shape["mat2"]["size"]
    has_bias = "mat1" not in shape or shape["self"]["size"] == [outer]
    if shape["mat2"].get("strides") != [1, inner] or not has_bias or {"alpha", "beta"} & shape.keys():
        return "it is no linear layer's forward pass"
    return (
        "there are no sparse layers in double" if case.dtype == torch.float64 else skip_without_compiler(case)
    )


def _parts(operands: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor | None]:
    return operands[-2], operands[-1].t(), operands[0] if len(operands) == 3 else None
