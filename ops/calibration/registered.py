"""The three variants as one of torch's operators, which a trace records."""

import torch
from torch import Tensor

from ops.backend.runtime.graphs import operator_kernel
from ops.calibration import api


@torch.library.custom_op("opsweep::calibrate", mutates_args=())
@operator_kernel
def calibrate(
    variant: str, tensors: list[Tensor], reals: list[float], counts: list[int]
) -> tuple[Tensor, Tensor]:
    run = {"plain": api._plain, "by_feature": api._by_feature, "generic": api._generic}[variant]
    return run(tuple(tensors), (*reals, *counts))


@calibrate.register_fake
def _(variant: str, tensors: list[Tensor], reals: list[float], counts: list[int]) -> tuple[Tensor, Tensor]:
    logit = tensors[0]
    return logit.new_empty(logit.shape), logit.new_empty(logit.numel(), dtype=torch.int64)
