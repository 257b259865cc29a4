"""The serving path in plain torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case
from ops.embeddings.bags.torch_form import pooled
from ops.embeddings.merge.pipeline import Bags, Result, Route, Stages, compose
from ops.embeddings.quantize.torch_form import quantize, restore


def pipeline(case: Case, sources: list[Any], route: Route) -> Callable[[], Result]:
    def lookup(bags: Bags) -> Callable[[], Tensor]:
        tables = bags.tables, route.dims, ["int4"] * len(route.dims)
        dtype = torch.uint8 if route.fused else torch.float16
        return functools.partial(pooled, *tables, bags.indices, bags.offsets, None, "sum", dtype, route.bits)

    def move(parts: list[Tensor]) -> Result:
        arrived = [part.to(route.target, non_blocking=route.target.type == "cuda") for part in parts]
        return arrived if route.all_to_one_only else torch.cat(arrived, 1)

    stages = Stages(
        lookup,
        functools.partial(quantize, dims=route.dims, bits=route.bits),
        move,
        functools.partial(restore, dims=route.arriving_dims, bits=route.bits, dtype=torch.float16),
    )
    return compose(stages, sources, route, case.device)
