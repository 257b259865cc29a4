"""Benchmark inputs, their element and byte counts, and the check of a result."""

from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case, chosen, skip_without_compiler
from ops.embeddings.bags import bench as bags
from ops.embeddings.bags.layout import Table
from ops.embeddings.merge.pipeline import Bags, Route
from ops.embeddings.quantize import reference, torch_form
from ops.embeddings.quantize.bench import check_quantized, shape_or_dtype_error
from ops.embeddings.quantize.layout import packed_bytes

WIRE_BITS = {"fp16": 0, "int8": 8, "int4": 4}
# FBGEMM's sweep: its batches are for this many sources, and no source has more elements than this.
SWEEP_SOURCES, SWEEP_MOST_ELEMENTS = 8, 983_040_000
_FLAGS = ("all_to_one_only", "skip_dequantization", "sweep_rules")


def route_of(case: Case) -> Route:
    """GPUs are counted from the case's device."""
    shape, gpus = case.shape, torch.cuda.device_count() if case.device.type == "cuda" else 0
    all_to_one_only, skip_dequantization, sweep_rules = (chosen(case, flag, (False, True)) for flag in _FLAGS)
    if min(shape["dim"], shape["tables"], shape["rows"]) < 1:
        raise ValueError("dim, tables and rows must each be at least 1")

    def device(number: int) -> torch.device:
        return torch.device("cuda", ((case.device.index or 0) + number) % gpus) if gpus else case.device

    sources = tuple(map(device, range(shape["sources"] or gpus or 1)))
    batch = shape["batch"] * (max(1, SWEEP_SOURCES // len(sources)) if sweep_rules else 1)
    target = torch.device("cpu") if shape["dst_device"] == "cpu" else device(_destination(case))
    bits, dims = WIRE_BITS[chosen(case, "wire", WIRE_BITS)], (shape["dim"],) * shape["tables"]
    return Route(case.variant, batch, dims, bits, sources, target, all_to_one_only, skip_dequantization)


def _destination(case: Case) -> int:
    number = case.shape["dst_device"] or 0
    if type(number) is not int or number < 0:
        raise ValueError(f"shape.dst_device must be the number of a GPU, or cpu, not {number!r}")
    return number


def tables_of(case: Case) -> list[Table]:
    return [Table(case.shape["rows"], case.shape["dim"], 4)] * int(case.shape["tables"])


def skip(case: Case) -> str | None:
    route = route_of(case)
    if route.fused and not route.bits:
        return "fused output needs int8 or int4 on the wire"
    if case.shape["sweep_rules"] and route.batch * sum(route.dims) > SWEEP_MOST_ELEMENTS:
        return f"a source would have over {SWEEP_MOST_ELEMENTS:,} elements"
    devices = torch.cuda.device_count() if case.device.type == "cuda" else 1
    if case.shape["dst_device"] != "cpu" and _destination(case) >= devices:
        return f"dst_device is {case.shape['dst_device']}, and the last device is {devices - 1}"
    return None


def skip_ours(case: Case) -> str | None:
    return skip(case) or skip_without_compiler(case)


def inputs(case: Case) -> tuple[list[Any], Route]:
    route, sources = route_of(case), list[Any]()
    for number, device in enumerate(route.sources):
        random = torch.Generator(device).manual_seed(case.seed * len(route.sources) + number)
        if route.looks_up:
            lengths = bags.bag_lengths(route.batch * len(route.dims), case.shape["length"], False, random)
            tables = [bags.draw_table(table, random) for table in tables_of(case)]
            sources.append(Bags(tables, *bags.draw_bags(lengths, case.shape["rows"], 0, random)))
        else:
            pooled = torch.randn(
                route.batch, sum(route.dims), generator=random, dtype=torch.float16, device=device
            )
            ready = route.bits and not route.quantizes
            sources.append(torch_form.quantize(pooled, route.dims, route.bits) if ready else pooled)
    return sources, route


def metrics(case: Case, own_streams: bool = False) -> dict[str, Any]:
    route = route_of(case)
    count, each = len(route.sources), route.batch * sum(route.dims)
    far = [device for device in route.sources if device != route.target]
    notes = []
    if count > len(set(route.sources)):
        forks = own_streams and route.computes and case.device.type == "cuda"
        how = "on separate streams" if forks else "in turn"
        notes.append(f"sources share a device, {how}")
    if route.target.type == "cuda" and not all(
        torch.cuda.can_device_access_peer(one, route.target) for one in far
    ):
        notes.append("without peer access, copies fall back to staging")
    return {
        "elements": count * each,
        "elements_per_source": each,
        "elements_per_s": {"per_second": count * each},
        "output_bytes": _output_bytes(route),
        "link_bytes": len(far) * _wire_bytes(route),
        "local_bytes": 0 if route.all_to_one_only else (count - len(far)) * _wire_bytes(route),
        "notes": notes,
    }


def our_metrics(case: Case) -> dict[str, Any]:
    return metrics(case, own_streams=True)


def bytes_moved(case: Case) -> float:
    """What the sources read and the target ends with. What passes between stages is not counted."""
    route = route_of(case)
    if route.looks_up:
        read = bags.lookup_bytes(tables_of(case), route.batch, case.shape["length"])
    elif route.quantizes:
        read = 2 * route.batch * sum(route.dims)
    elif route.all_to_one_only:
        return float(2 * metrics(case)["link_bytes"])
    else:
        read = _wire_bytes(route)
    return len(route.sources) * read + _output_bytes(route)


def _wire_bytes(route: Route) -> int:
    return route.batch * sum(packed_bytes(dim, route.bits) if route.bits else 2 * dim for dim in route.dims)


def _output_bytes(route: Route) -> int:
    return len(route.sources) * (2 * route.batch * sum(route.dims) if route.restores else _wire_bytes(route))


def check(got: Any, want: Tensor, args: tuple[Any, Route], exactly: bool = True) -> str | dict[str, float]:
    """What was only moved must be unchanged, and what was only quantised must have the reference's bits."""
    route = args[1]
    parts, count = (got, len(route.sources)) if route.all_to_one_only else ([got], 1)
    if (
        not isinstance(parts, list)
        or [getattr(part, "device", None) for part in parts] != [route.target] * count
    ):
        wanted = f"a list of {count} tensors" if route.all_to_one_only else "a tensor"
        return f"the result must be {wanted} on {route.target}"
    got, dims = torch.cat(parts, 1), route.dims * len(route.sources)
    if route.looks_up and not route.bits:
        return bags.check_sums(
            got, want, torch.float16, bags.SUM_ERROR if exactly else bags.HALF_WEIGHTS_ERROR
        )
    if route.looks_up or (route.quantizes and not exactly):
        return check_quantized(got, want, dims, route.bits, packed=not route.restores)
    if route.quantizes:
        want = reference.quantize(want, dims, route.bits)
        want = reference.restore(want, dims, route.bits, torch.float16) if route.restores else want
    if problem := shape_or_dtype_error(got, want.shape, want.dtype):
        return problem
    if not torch.equal(got, want):
        at = tuple((got != want).nonzero()[0].tolist())
        return f"element {list(at)} is {got[at].item()}, expected {want[at].item()}"
    return {"max_error": 0.0}


def check_rival(got: Any, want: Tensor, args: tuple[Any, Route]) -> str | dict[str, float]:
    """Allows for weights rounded to float16, and for products that are not fused."""
    return check(got, want, args, exactly=False)
