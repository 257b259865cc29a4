"""Our bags with the signature of torch's embedding bag operator, as impls of a captured step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case, skip_without_compiler
from ops.embeddings.bags import reference
from ops.embeddings.bags.api import TableBatchedEmbeddingBag

_POOLINGS = ("sum", "mean")  # by torch's number


def converted(case: Case, weight: Tensor, *rest: Any, weight_type: str = "") -> Callable[[], Tensor]:
    pooling, *bags = _parts(*rest)
    return functools.partial(_module(weight, weight_type, pooling), *bags)


def expected(weight: Tensor, *rest: Any, weight_type: str) -> Tensor:
    pooling, *bags = _parts(*rest)
    module = _module(weight, weight_type, pooling)
    return reference.pooled(module.tables, module.dims, module.weight_types, *bags, pooling)


def skip(case: Case) -> str | None:
    if case.shape.get("mode", 0) >= len(_POOLINGS) or case.shape.get("padding_idx", -1) >= 0:
        return "our bags have no maximum and no padding index"
    return "our bags have no double" if case.dtype == torch.float64 else skip_without_compiler(case)


def _module(weight: Tensor, weight_type: str, pooling: str) -> TableBatchedEmbeddingBag:
    """Unless a type is named, the table holds the same values."""
    weight_type = weight_type or ("fp16" if weight.dtype == torch.float16 else "fp32")
    return TableBatchedEmbeddingBag.from_float(
        [weight], weight_type, pooling=pooling, output_dtype=weight.dtype
    )


def _parts(
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Any, ...]:
    """The pooling, and the arguments as a model that uses our module would hold them."""
    ends = offsets if include_last_offset else torch.cat([offsets, offsets.new_full([1], len(indices))])
    return _POOLINGS[mode], indices, ends, None if weights is None else weights.float()
