"""Each kind of compressed weight, with its functions and the names of its parts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ops.sparsity.linear import block, quantized, semi
from ops.sparsity.linear.stored import Plan, Stored


class Format(NamedTuple):
    store: Callable[[Tensor, int], Stored]
    plan: Callable[[Stored], Plan]
    dense: Callable[[Stored], Tensor]
    linear: Callable[[Tensor, Stored, Tensor | None], Tensor]
    fallback: Callable[[torch.device, torch.dtype], str | None]  # what it does instead of a sparse product
    parts: tuple[str, ...]


QUANTIZED = Format(
    quantized.store,
    quantized.plan,
    quantized.dense,
    quantized.linear,
    quantized.fallback,
    ("codes", "positions", "scales"),
)
FORMATS = {
    "semi": Format(semi.store, semi.plan, semi.dense, semi.linear, semi.fallback, ("compressed",)),
    "block": Format(
        block.store, block.plan, block.dense, block.linear, block.fallback, ("blocks", "starts", "columns")
    ),
    "int8": QUANTIZED,
    "int4": QUANTIZED,
}
