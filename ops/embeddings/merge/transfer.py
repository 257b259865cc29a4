"""Copies tensors into their places on one device, each on its own stream, ordered by events."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ops.backend.runtime import driver

_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32}


class Transfer(NamedTuple):
    source: Tensor
    place: Tensor  # contiguous, or a range of a matrix's columns; the source itself if it need not move
    stream: torch.cuda.Stream | None  # on which the source is ready


def merged(
    parts: Sequence[Tensor], axis: int, target: torch.device, streams: Sequence[torch.cuda.Stream | None]
) -> Tensor:
    sizes, shape = [part.shape[axis] for part in parts], list(parts[0].shape)
    shape[axis] = sum(sizes)
    result = _empty(shape, parts[0].dtype, target)
    deliver(list(map(Transfer, parts, result.split(sizes, axis), streams)), target)
    return result


def moved(
    tensors: Sequence[Tensor], target: torch.device, streams: Sequence[torch.cuda.Stream | None]
) -> list[Tensor]:
    arrived = [one if one.device == target else _empty(one.shape, one.dtype, target) for one in tensors]
    deliver(list(map(Transfer, tensors, arrived, streams)), target)
    return arrived


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory is pinned, so that GPUs can write to it at the same time."""
    return torch.empty(tuple(shape), dtype=dtype, device=device, pin_memory=device.type == "cpu")


def deliver(transfers: list[Transfer], target: torch.device) -> None:
    receiver = torch.cuda.current_stream(target) if target.type == "cuda" else None
    # The allocator may have handed out memory that the receiver's earlier work still uses.
    free = receiver.record_event() if receiver else None
    senders: dict[torch.cuda.Stream, None] = {}
    # The host's copies come last, since those from pageable memory hold it up.
    for source, place, stream in sorted(transfers, key=lambda transfer: transfer.source.is_cpu):
        sender = stream or (torch.cuda.current_stream(source.device) if source.is_cuda else receiver)
        if sender is None:
            if place is not source:
                place.copy_(source)
            continue
        senders[sender] = None
        if place is not source and source.numel():
            if free and sender != receiver:
                sender.wait_event(free)
            with torch.cuda.stream(sender):
                _copy(source, place, sender)
        if stream:  # the source's memory must outlive its use on a stream that may not be its own
            source.record_stream(receiver if receiver and place is source else stream)

    for sender in senders:
        if receiver is None:
            sender.synchronize()
        elif sender != receiver:
            receiver.wait_stream(sender)


def _copy(source: Tensor, place: Tensor, stream: torch.cuda.Stream) -> None:
    if not _reaches(source.device, place.device):
        place.copy_(source, non_blocking=True)  # staged through the host, or through a temporary tensor
        return
    source, size = source.resolve_conj().resolve_neg(), source.element_size()
    if source.ndim != 2 or source.stride(1) != 1 or source.stride(0) < source.shape[1]:
        source = source.contiguous()
    if source.device == place.device and (word := _widest_word(source, place)):
        # Within a GPU, the driver's copy of rows has half the speed of a kernel that moves whole words.
        place.view(word).copy_(source.view(word))
    elif source.is_contiguous() and place.is_contiguous():
        driver.copy(
            source.data_ptr(), place.data_ptr(), source.nbytes, stream.cuda_stream, stream.device.index
        )
    elif max(source.stride(0), place.stride(0)) * size <= driver.MOST_PITCH:
        start, end = ((tensor.data_ptr(), tensor.stride(0) * size) for tensor in (source, place))
        driver.copy_rows(
            start, end, source.shape[1] * size, len(source), stream.cuda_stream, stream.device.index
        )
    else:
        place.copy_(source, non_blocking=True)
    if source.is_cpu and source.is_pinned():
        # Only a copy of torch's own keeps it from reusing pinned memory that is still being read.
        first = (slice(1),) * source.ndim
        place[first].copy_(source[first], non_blocking=True)


def _widest_word(source: Tensor, place: Tensor) -> torch.dtype | None:
    """The dtype in which both matrices can be viewed, if there is one of 4 bytes or more."""
    counts = (
        source.shape[1],
        source.stride(0),
        place.stride(0),
        source.storage_offset(),
        place.storage_offset(),
    )
    return _WORDS.get(math.gcd(16, source.data_ptr(), math.gcd(*counts) * source.element_size()))


@functools.cache
def _reaches(source: torch.device, target: torch.device) -> bool:
    """Whether the driver can copy from one to the other directly."""
    if source == target or "cpu" in (source.type, target.type):
        return True
    if not torch.cuda.can_device_access_peer(source, target):
        return False
    # torch enables peer access, for all of its allocator's memory, at its own first copy.
    torch.empty(1, device=target).copy_(torch.empty(1, device=source))
    return True
