"""The copies between devices as torch's operators, which `torch.compile` records."""

import torch
from torch import Tensor

from ops.embeddings.merge import transfer


@torch.library.custom_op("opsweep::merge", mutates_args=())
def merge(parts: list[Tensor], axis: int, target: torch.device) -> Tensor:
    return transfer.merged(parts, axis, target, [None] * len(parts))


@merge.register_fake
def _(parts: list[Tensor], axis: int, target: torch.device) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return torch.empty(shape, dtype=parts[0].dtype, device=target)


@torch.library.custom_op("opsweep::move", mutates_args=())
def move(tensors: list[Tensor], target: torch.device) -> list[Tensor]:
    """None of them may be on the target, since an operator cannot return its input."""
    return transfer.moved(tensors, target, [None] * len(tensors))


@move.register_fake
def _(tensors: list[Tensor], target: torch.device) -> list[Tensor]:
    return [torch.empty(tensor.shape, dtype=tensor.dtype, device=target) for tensor in tensors]
