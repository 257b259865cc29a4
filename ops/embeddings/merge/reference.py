"""What each source contributes, before any rounding."""

from typing import Any

import torch
from torch import Tensor

from ops.embeddings.bags.reference import pooled
from ops.embeddings.merge.pipeline import Route


def side_by_side(sources: list[Any], route: Route) -> Tensor:
    if route.looks_up:
        kinds = ["int4"] * len(route.dims)
        sources = [
            pooled(bags.tables, route.dims, kinds, bags.indices, bags.offsets).float() for bags in sources
        ]
    return torch.cat([source.to(route.target) for source in sources], 1)
