"""The public functions and their argument checks."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ops.backend.runtime.checks import dense, integer, listed, one_of
from ops.backend.runtime.graphs import Result, as_one_node, concatenated, is_traced
from ops.backend.runtime.torch_private import graph_break
from ops.embeddings.merge import transfer

Device: TypeAlias = torch.device | str | int
Streams: TypeAlias = Sequence[torch.cuda.Stream | None] | None

_form_of = operator.attrgetter("dtype", "ndim")


def merge_pooled_embeddings(
    pooled_embeddings: Sequence[Tensor],
    uncat_dim_size: int,
    target_device: Device,
    cat_dim: int = 1,
    *,
    streams: Streams = None,
) -> Tensor:
    """Concatenates matrices from any devices into a new one on `target_device`.

    Each goes straight into its place, on its own device's current stream or on its entry of `streams`: the
    stream on which it is ready. The result is ready on the target's current stream. The host waits only if
    the target is the CPU, or a source is in pageable memory.
    """
    if is_dynamo_compiling():
        return _traced(_merge_node, streams, pooled_embeddings, uncat_dim_size, target_device, cat_dim)
    if streams is None:
        joined = _joined_locally(pooled_embeddings, uncat_dim_size, target_device, cat_dim)
        if joined is not None:
            return joined
    target, cat_dim = _target(target_device), one_of("cat_dim", cat_dim, (0, 1))
    uncat_dim_size = integer("uncat_dim_size", uncat_dim_size, 0)
    streams = _checked("pooled_embeddings", pooled_embeddings, streams, target)
    if not streams:
        raise ValueError("pooled_embeddings must not be empty")
    dtype = pooled_embeddings[0].dtype
    for number, part in enumerate(pooled_embeddings):
        if part.dtype != dtype:
            raise TypeError(f"pooled_embeddings[{number}] is {part.dtype}, but the first is {dtype}")
        if part.ndim != 2 or part.shape[1 - cat_dim] != uncat_dim_size:
            raise ValueError(
                f"pooled_embeddings[{number}] has shape {list(part.shape)}, but must be a matrix with "
                f"uncat_dim_size={uncat_dim_size} {'rows' if cat_dim else 'columns'}"
            )
    if all(part.device == target for part in pooled_embeddings):  # one launch, once their streams are done
        return concatenated(
            transfer.moved(pooled_embeddings, target, streams) if any(streams) else pooled_embeddings,
            cat_dim,
        )
    if not any(streams) and is_traced(pooled_embeddings[0]):
        return cast(Tensor, torch.ops.opsweep.merge(pooled_embeddings, cat_dim, target))
    return transfer.merged(pooled_embeddings, cat_dim, target, streams)


def all_to_one_device(
    input_tensors: Sequence[Tensor], target_device: Device, *, streams: Streams = None
) -> list[Tensor]:
    """Brings tensors to `target_device` as `merge_pooled_embeddings` does. Those there are not copied."""
    if is_dynamo_compiling():
        return _traced(_move_node, streams, input_tensors, target_device)
    streams = _checked("input_tensors", input_tensors, streams, target := _target(target_device))
    if any(streams) or not (input_tensors and is_traced(input_tensors[0])):
        return transfer.moved(input_tensors, target, streams)
    away = [given for given in input_tensors if given.device != target]
    arrived = iter(torch.ops.opsweep.move(away, target) if away else ())
    return [given if given.device == target else next(arrived) for given in input_tensors]


_merge_node, _move_node = as_one_node(merge_pooled_embeddings), as_one_node(all_to_one_device)


def _joined_locally(parts: Any, size: Any, target: Any, cat_dim: Any) -> Tensor | None:
    """For matrices on the target. With small ones, looking at each costs more than looking at the result.

    None leaves it to the full checks, which name any mistake.
    """
    try:
        first, target = parts[0], target if type(target) is torch.device else _target(target)
        has_counts = type(size) is type(cat_dim) is int and cat_dim >= 0
        if not has_counts or first.device != target or set(map(_form_of, parts)) != {(first.dtype, 2)}:
            return None
        result = torch.cat(parts, cat_dim)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
    is_plain = type(result) is Tensor and result.layout is torch.strided and not result.requires_grad
    return result if is_plain and result.size(1 - cat_dim) == size else None


def _traced(node: Callable[..., Result], streams: Streams, *args: Any) -> Result:
    if streams is None:
        return node(*args)
    graph_break("a graph cannot hold a call with `streams`: make it outside the graph")
    return cast(Result, torch.compiler.disable(node)(*args, streams=streams))


def _target(given: Device) -> torch.device:
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        raise ValueError(f"target_device must be a device, not {given!r}") from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"target_device must be the CPU or one of the {torch.cuda.device_count()} GPUs, not {device}"
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _checked(
    name: str, tensors: Sequence[Tensor], streams: Streams, target: torch.device
) -> Sequence[torch.cuda.Stream | None]:
    if not isinstance(tensors, Sequence):
        raise TypeError(f"{name} must be a list of tensors, not {type(tensors).__name__}")
    streams = [None] * len(tensors) if streams is None else listed("streams", streams)
    if len(streams) != len(tensors):
        raise ValueError(f"streams has {len(streams)} entries for {len(tensors)} tensors")
    for number, (tensor, stream) in enumerate(zip(tensors, streams, strict=True)):
        if not (
            dense(f"{name}[{number}]", tensor, None, traceable=True).is_cpu
            or tensor.is_cuda
            or target.type == "meta"
        ):
            raise ValueError(f"{name}[{number}] must be on the CPU or a GPU, not on {tensor.device}")
        if stream is not None and not (
            isinstance(stream, torch.cuda.Stream) and stream.device == tensor.device
        ):
            raise ValueError(f"streams[{number}] must be None or a stream of {tensor.device}, not {stream!r}")
    return streams
