"""Tells cheaply whether a result has the very bits of one that was found right."""

import ctypes
import uuid
from typing import Any

import torch
from torch import Tensor

from runner.worker.arguments import extent

# Words are summed in this many columns. It is prime, so rows that change places change the sums.
COLUMNS = 1021
GLIMPSED_BYTES = 256

Folded = list[tuple[Any, Tensor | None]]


def folded(outputs: dict[str, Any]) -> Folded:
    """A few kilobytes for each output. On a GPU this is queued on the caller's stream, and does not wait."""
    return [
        ((name, one.dtype, one.shape), _folded(one))
        if isinstance(one, Tensor)
        else ((name, _label(one)), None)
        for name, one in outputs.items()
    ]


def digest(parts: Folded) -> int:
    return hash(tuple((key, None if sums is None else _bytes(sums.cpu())) for key, sums in parts))


def glimpse(tensors: list[Tensor]) -> list[bytes]:
    """Some bytes from all over each tensor in host memory. No other Python thread gets to run meanwhile."""
    found = []
    for tensor in tensors:
        if tensor.is_cpu and tensor.numel():
            count = extent(tensor.shape, tensor.stride()) * tensor.element_size()
            memory = memoryview((ctypes.c_char * count).from_address(tensor.data_ptr()))
            found.append(memory[:: -(count // GLIMPSED_BYTES | 1)].tobytes())
    return found


def _bytes(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _folded(tensor: Tensor) -> Tensor:
    if tensor.nbytes < 16 * COLUMNS:
        return tensor.clone(memory_format=torch.contiguous_format)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, [1]).view(torch.uint8)
    whole = len(data) // (8 * COLUMNS) * 8 * COLUMNS
    words = (data[:whole].clone() if data.storage_offset() % 8 else data[:whole]).view(torch.int64)
    return torch.cat([words.view(-1, COLUMNS).sum(0).view(torch.uint8), data[whole:]])


def _label(value: Any) -> Any:
    """An object that only a `check` understands is never known again."""
    return value if isinstance(value, str | bytes | None) else uuid.uuid4()
