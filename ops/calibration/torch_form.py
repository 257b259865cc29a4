"""The best form of each operator in plain torch. None synchronises, and all compile."""

import math

import torch
from torch import Tensor


def plain(
    logit: Tensor,
    examples: Tensor,
    positives: Tensor,
    positive_weight: float,
    lower_bound: float,
    upper_bound: float,
    in_use_after: int,
    weight: float,
) -> tuple[Tensor, Tensor]:
    p = _probability(logit, positive_weight)
    ids = _uniform_bin(p, upper_bound - lower_bound, examples.numel())
    return _predict(logit, p, ids, examples, positives, in_use_after, weight), ids


def by_feature(
    logit: Tensor,
    values: Tensor,
    lengths: Tensor,
    num_segments: int,
    examples: Tensor,
    positives: Tensor,
    num_bins: int,
    positive_weight: float,
    lower_bound: float,
    upper_bound: float,
    in_use_after: int,
    weight: float,
) -> tuple[Tensor, Tensor]:
    p = _probability(logit, positive_weight)
    local = _uniform_bin(p, upper_bound - lower_bound, num_bins)
    ids = local.add_(_slot(values, lengths, num_segments), alpha=num_bins)
    return _predict(logit, p, ids, examples, positives, in_use_after, weight), ids


def generic(
    logit: Tensor,
    values: Tensor,
    lengths: Tensor,
    num_segments: int,
    examples: Tensor,
    positives: Tensor,
    boundaries: Tensor,
    positive_weight: float,
    in_use_after: int,
    weight: float,
) -> tuple[Tensor, Tensor]:
    p = _probability(logit, positive_weight)
    local = torch.bucketize(p, boundaries).masked_fill_(p.isnan(), 0)
    ids = local.add_(_slot(values, lengths, num_segments), alpha=boundaries.numel() + 1)
    return _predict(logit, p, ids, examples, positives, in_use_after, weight), ids


def _probability(logit: Tensor, positive_weight: float) -> Tensor:
    shifted = logit.reshape(-1).double() + (math.log(positive_weight) if positive_weight else -math.inf)
    if logit.dtype != torch.float64:
        shifted = _rounded(shifted.float(), logit.dtype)
    return shifted.neg_().exp_().double().add_(1).reciprocal_()


def _rounded(single: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return single
    if not torch.compiler.is_compiling():
        return single.to(dtype).float()
    # Inductor drops a cast down and up again, which moves most logits to another bin. This rounds the same,
    # but for float16's subnormal and overflowing values, where the probability is 0.5, 0 or 1 either way.
    dropped = 13 if dtype == torch.float16 else 16
    bits = single.view(torch.int32)
    rounded = (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) & -(1 << dropped)
    return torch.where(single.isnan(), single, rounded.view(torch.float32))


def _uniform_bin(p: Tensor, width: float, num_bins: int) -> Tensor:
    # On CUDA, dividing by a Python number multiplies by its reciprocal, which moves values on an edge.
    step = torch.full((), width / num_bins, dtype=p.dtype, device=p.device)
    return (p / step).ceil_().nan_to_num_(1.0).clamp_(1, num_bins).long().sub_(1)


def _slot(values: Tensor, lengths: Tensor, num_segments: int) -> Tensor:
    lengths, available = lengths.reshape(-1), values.numel()
    if not available:
        return torch.zeros_like(lengths, dtype=torch.int64)
    last = lengths.clamp(0, available + 1).cumsum(0).sub_(1)
    value = values.take(last.clamp(0, available - 1))
    return (value + 1).mul_((lengths == 1) & (last < available) & (value >= 0) & (value < num_segments))


def _predict(
    logit: Tensor,
    p: Tensor,
    ids: Tensor,
    examples: Tensor,
    positives: Tensor,
    in_use_after: int,
    weight: float,
) -> Tensor:
    seen = examples.take(ids)
    blended = positives.take(ids).div_(seen).mul_(weight).add_(p, alpha=1 - weight)
    return torch.where(seen > in_use_after, blended, p).to(logit.dtype).view(logit.shape)
