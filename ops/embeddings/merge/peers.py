"""The serving path as FBGEMM's benchmark composes it, but with INT4 restored by the right inverse."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case
from ops.backend.runtime.fbgemm import operator, why_unavailable
from ops.embeddings.bags import peers as bags_peers
from ops.embeddings.merge import bench
from ops.embeddings.merge.pipeline import Bags, Result, Route, Stages, compose
from ops.embeddings.quantize import peers as quantize_peers


def pipeline(case: Case, sources: list[Any], route: Route) -> Callable[[], Result]:
    def lookup(bags: Bags) -> Callable[[], Tensor]:
        dtype = torch.uint8 if route.fused else torch.float16
        module = bags_peers.module(bags.tables, route.dims, ["int4"] * len(route.dims), "sum", dtype, "none")
        return functools.partial(module, bags.indices, bags.offsets)

    bits, widths = route.bits or 8, list(route.dims)
    one_table, gather, merge = (
        quantize_peers.quantizer(torch.float32, bits),
        *map(operator, ("all_to_one_device", "merge_pooled_embeddings")),
    )

    def quantize(pooled: Tensor) -> Tensor:
        return torch.cat([one_table(table.float()) for table in pooled.split(widths, 1)], 1)

    def move(parts: list[Tensor]) -> Any:
        return (
            gather(parts, route.target) if route.all_to_one_only else merge(parts, route.batch, route.target)
        )

    restore = quantize_peers.restorer(route.arriving_dims, bits, torch.float16, route.target)
    return compose(Stages(lookup, quantize, move, restore), sources, route, case.device)


def skip(case: Case) -> str | None:
    if reason := bench.skip(case) or why_unavailable(case.device):
        return reason
    route = bench.route_of(case)
    if route.all_to_one_only and route.target.type != case.device.type:
        return "FBGEMM's all_to_one_device does not go from GPUs to the CPU"
    if route.looks_up and (
        reason := bags_peers.why_unsupported(bench.tables_of(case), route.bits * route.fused, case.device)
    ):
        return reason
    if route.quantizes and (
        reason := quantize_peers.why_unsupported(route.dims, route.bits, case.device, False)
    ):
        return reason
    return (
        quantize_peers.why_unsupported(route.arriving_dims, route.bits, route.target, True)
        if route.restores
        else None
    )
