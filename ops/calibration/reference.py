"""What the operators compute, step by step, in NumPy. It shares no arithmetic with the kernels."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Doubles = NDArray[np.float64]
Ids = NDArray[np.int64]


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
    p = probability(logit, positive_weight)
    ids = _uniform_bin(p, upper_bound - lower_bound, examples.numel())
    return finish(logit, p, ids, examples, positives, in_use_after, weight)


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
    p = probability(logit, positive_weight)
    ids = _uniform_bin(p, upper_bound - lower_bound, num_bins)
    ids += _slot(values, lengths, num_segments) * num_bins
    return finish(logit, p, ids, examples, positives, in_use_after, weight)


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
    p = probability(logit, positive_weight)
    ids = np.where(np.isnan(p), 0, np.searchsorted(_flat(boundaries), p, side="left"))
    ids += _slot(values, lengths, num_segments) * (boundaries.numel() + 1)
    return finish(logit, p, ids, examples, positives, in_use_after, weight)


def probability(logit: Tensor, positive_weight: float) -> Doubles:
    shift = math.log(positive_weight) if positive_weight else -math.inf
    with np.errstate(all="ignore"):
        shifted = _flat(_round(_flat(logit) + shift, logit.dtype))
        e = np.exp(-shifted)
        if logit.dtype != torch.float64:
            e = e.astype(np.float32).astype(np.float64)
        return np.asarray(1 / (1 + e))


def finish(
    logit: Tensor, p: Doubles, ids: Ids, examples: Tensor, positives: Tensor, in_use_after: int, weight: float
) -> tuple[Tensor, Tensor]:
    """The operators' result, given each logit's probability and bin id."""
    seen, clicked = _flat(examples)[ids], _flat(positives)[ids]
    with np.errstate(all="ignore"):
        prediction = np.where(seen > in_use_after, clicked / seen * weight + p * (1 - weight), p)
    rounded = _round(prediction, logit.dtype).reshape(logit.shape)
    return rounded.to(logit.device), torch.from_numpy(ids).to(logit.device)


def _uniform_bin(p: Doubles, width: float, num_bins: int) -> Ids:
    bins = np.ceil(np.nan_to_num(p, nan=0.0) / (width / num_bins)) - 1
    ids: Ids = np.clip(bins, 0, num_bins - 1).astype(np.int64)
    return ids


def _slot(values: Tensor, lengths: Tensor, num_segments: int) -> Ids:
    value, length = values.cpu().numpy().ravel(), lengths.cpu().numpy().ravel().astype(np.int64)
    owned = np.clip(length, 0, len(value) + 1)
    start = np.cumsum(owned) - owned
    single = (length == 1) & (start < len(value))
    segment = np.full(len(length), -1, dtype=np.int64)
    segment[single] = value[start[single]]
    return np.where((segment >= 0) & (segment < num_segments), segment + 1, 0)


def _flat(tensor: Tensor) -> Doubles:
    return tensor.detach().cpu().double().numpy().ravel()


def _round(values: Doubles, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor if dtype == torch.float64 else tensor.float().to(dtype)
