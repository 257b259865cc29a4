"""The serving path as a benchmark: each source looks up and quantises, and the target merges and restores."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops.backend.case import Case
from ops.embeddings import (
    TableBatchedEmbeddingBag,
    all_to_one_device,
    dequantize_tables,
    merge_pooled_embeddings,
    quantize_tables,
)

Step = Callable[[Tensor], Tensor]
Result = Tensor | list[Tensor]


class Bags(NamedTuple):
    """A source that has INT4 tables to look up."""

    tables: list[Tensor]
    indices: Tensor
    offsets: Tensor


@dataclass(frozen=True)
class Route:
    variant: str
    batch: int
    dims: tuple[int, ...]  # of one source's tables
    bits: int  # on the wire; 0 for float16
    sources: tuple[torch.device, ...]
    target: torch.device
    all_to_one_only: bool
    skip_dequantization: bool

    @property
    def looks_up(self) -> bool:
        return self.variant.endswith("tbe")

    @property
    def fused(self) -> bool:
        return self.variant == "p2p_fused_tbe"

    @property
    def quantizes(self) -> bool:
        return bool(self.bits) and self.variant in ("p2p_quant", "p2p_tbe")

    @property
    def computes(self) -> bool:
        """Whether a source has work to do before its rows move."""
        return self.looks_up or self.quantizes

    @property
    def restores(self) -> bool:
        return bool(self.bits) and self.variant != "p2p" and not self.skip_dequantization

    @property
    def arriving_dims(self) -> tuple[int, ...]:
        """The tables in each tensor that reaches the target."""
        return self.dims if self.all_to_one_only else self.dims * len(self.sources)


@dataclass(frozen=True)
class Stages:
    """One library's steps for a route."""

    lookup: Callable[[Bags], Callable[[], Tensor]]  # not timed, unlike what it returns
    quantize: Step
    move: Callable[..., Result]  # takes the sources' tensors, and their `streams` if `own_streams`
    restore: Step
    own_streams: bool = False  # otherwise a source uses its device's current stream


def ours(case: Case, sources: list[Any], route: Route) -> Callable[[], Result]:
    def lookup(bags: Bags) -> Callable[[], Tensor]:
        dtype, bits = (torch.uint8, route.bits) if route.fused else (torch.float16, 8)
        module = TableBatchedEmbeddingBag(bags.tables, route.dims, "int4", "sum", dtype, "none", bits)
        return functools.partial(module, bags.indices, bags.offsets)

    merge = functools.partial(merge_pooled_embeddings, uncat_dim_size=route.batch)
    stages = Stages(
        lookup,
        functools.partial(quantize_tables, dims=route.dims, bits=route.bits),
        functools.partial(all_to_one_device if route.all_to_one_only else merge, target_device=route.target),
        functools.partial(dequantize_tables, dims=route.arriving_dims, bits=route.bits),
        own_streams=True,
    )
    return compose(stages, sources, route, case.device)


def compose(
    stages: Stages, sources: Sequence[Any], route: Route, caller: torch.device
) -> Callable[[], Result]:
    """All of the work follows what is queued on the caller's stream, and that stream then waits for it."""
    starts = [stages.lookup(one) if route.looks_up else functools.partial(_as_it_is, one) for one in sources]

    def produce(start: Callable[[], Tensor]) -> Tensor:
        return stages.quantize(start()) if route.quantizes else start()

    def finish(arrived: Result) -> Result:
        if not route.restores:
            return arrived
        return stages.restore(arrived) if isinstance(arrived, Tensor) else list(map(stages.restore, arrived))

    elsewhere = {*route.sources, route.target} - {caller, torch.device("cpu")}
    forks = stages.own_streams and route.computes and caller.type == "cuda" and len(sources) > 1
    if not (elsewhere or forks):
        return lambda: finish(stages.move([produce(start) for start in starts]))
    own = [torch.cuda.Stream(device) for device in route.sources] if forks else None

    def run() -> Result:
        begun, parts = torch.cuda.current_stream(caller).record_event(), []
        for device in elsewhere:
            torch.cuda.current_stream(device).wait_event(begun)
        for start, stream in zip(starts, own or map(torch.cuda.current_stream, route.sources), strict=True):
            if own:
                here = stream.device == caller
                stream.wait_event(begun if here else torch.cuda.current_stream(stream.device).record_event())
            with stream:
                parts.append(produce(start))
        result = finish(stages.move(parts, streams=own) if own else stages.move(parts))
        for device in elsewhere:
            torch.cuda.current_stream(caller).wait_stream(torch.cuda.current_stream(device))
        return result

    return run


def _as_it_is(source: Tensor) -> Tensor:
    return source
