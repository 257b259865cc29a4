"""What stands for a `Sparse24Tensor` under `torch.export`, whose graphs cannot make a tensor subclass."""

import warnings

import torch
from torch import Tensor

from ops.sparsity import matrix
from ops.sparsity.layout import Rule

_KEPT = "kept_by_sparsify24"  # an attribute of each result


def kept(rows: Tensor, rule: Rule) -> Tensor:
    return matrix.masked(matrix.pattern_of(rows := rows.detach(), rule), torch.ones_like(rows)) != 0


def kept_by(pattern: Tensor) -> Tensor:
    if not hasattr(pattern, _KEPT):
        raise ValueError("under torch.export, pattern must be the very result of sparsify24")
    found: Tensor = getattr(pattern, _KEPT)
    return found


def masked(x: Tensor, mask: Tensor, factors: tuple[float, float]) -> Tensor:
    """A dense tensor. The factors scale its gradient where it is pruned, and where it is kept."""
    warnings.warn(
        "torch.export falls back to a masked dense tensor for sparsify24: for sparse products, use sparsify_",
        stacklevel=1,
    )
    result = x.where(mask, 0)
    if factors != matrix.MASKING:
        zeros = (x - x.detach()).nan_to_num(0, 0, 0)
        result = result.detach() + torch.where(mask, zeros * factors[1], zeros * factors[0])
    setattr(result, _KEPT, mask)
    return result
