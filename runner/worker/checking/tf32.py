"""By default torch lets cuDNN convolve floats in TF32, and whether it does depends on sizes and layouts."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.worker import switches, torch_private

_SWITCHES = {"conv": "cudnn.conv.fp32_precision"} | dict.fromkeys(
    ("lstm", "gru", "rnn_"), "cudnn.rnn.fp32_precision"
)
_DROPPED_BITS = 13


class wherever_allowed(TorchFunctionMode):
    """Rounds the operands of each function that cuDNN may run in TF32, as the switches are at its call."""

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        switch = [switch for prefix, switch in _SWITCHES.items() if name.startswith(prefix)]
        if (
            switch
            and "tf32" in switches.read(switch).values()
            and switches.read(["cudnn.enabled"])["cudnn.enabled"]
        ):
            self.was_used = True
            args = torch_private.tree_map_only(Tensor, _rounded, args)
        return func(*args, **kwargs or {})


def _rounded(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32 or tensor.ndim < 2:  # a bias is added in float32
        return tensor
    exact = tensor.detach()
    bits = (exact.view(torch.int32) + (1 << _DROPPED_BITS - 1)) & -(1 << _DROPPED_BITS)
    return tensor + (bits.view(torch.float32) - exact)  # which keeps the gradient
