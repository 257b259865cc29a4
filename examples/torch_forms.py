"""The baselines of the ops in op/. Run in float64, each is its op's reference too."""

import torch


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def transposed(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous()


def conv3x3(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.conv2d(x, weight, padding=1, groups=len(weight))
