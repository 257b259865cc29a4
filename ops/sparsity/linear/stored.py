"""A compressed weight. Its parts are the same on every device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Stored(NamedTuple):
    kind: str  # "semi", "block", "int8" or "int4"
    shape: tuple[int, int]
    dtype: torch.dtype  # of the layer
    size: int  # a block's side, or the inputs that share a scale
    parts: tuple[Tensor, ...]


# The shape and dtype of each part.
StoragePlan = list[tuple[tuple[int, ...], torch.dtype]]


class Unconvertible(ValueError):
    """This layer cannot take this config. The walk adds the layer's name."""


def damaged(how: str) -> ValueError:
    return ValueError(f"a converted weight is damaged: {how}")
