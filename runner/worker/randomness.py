"""The generators of torch, NumPy and Python, which get the case's seed before anything draws from them."""

import random

import numpy as np
import torch

from runner.worker.op_case import OpCase


def seed(case: OpCase) -> None:
    random.seed(case.seed)
    np.random.seed(case.seed % 2**32)
    torch.default_generator.manual_seed(case.seed)
    if case.device.type == "cuda":
        torch.cuda.manual_seed(case.seed)


def state(case: OpCase) -> list[bytes]:
    """That of torch's, to see whether a call drew from them."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if case.device.type == "cuda" else [])]
    return [one.numpy().tobytes() for one in states]
