"""Masks a weight's gradient as it is added to the earlier ones, in three passes over memory and not five."""

from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.torch_private import make_wrapper_subclass, torch_function, tree_map
from ops.sparsity import matrix
from ops.sparsity.matrix import Pattern


class UnmaskedGradient(Tensor):
    """Stands for `whole` under `pattern`, on its way to a leaf. Any use but `total += it` masks it first."""

    whole: Tensor
    pattern: Pattern

    @staticmethod
    def __new__(cls, whole: Tensor, pattern: Pattern) -> "UnmaskedGradient":
        made: UnmaskedGradient = make_wrapper_subclass(
            cls, whole.shape, dtype=whole.dtype, device=whole.device
        )
        made.whole, made.pattern = whole, pattern
        return made

    def __init__(self, whole: Tensor, pattern: Pattern) -> None:
        pass

    __torch_function__ = classmethod(torch_function({}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.add_.Tensor and type(args[0]) is Tensor and not kwargs:
            total, whole = args[0], args[1].taken()
            if matrix.kernels(whole).add_masked(whole, args[1].pattern.masks, total):
                return total

        def masked(one: Any) -> Any:
            return matrix.masked(one.pattern, one.taken()) if isinstance(one, cls) else one

        return func(*tree_map(masked, args), **tree_map(masked, kwargs or {}))

    def taken(self) -> Tensor:
        """Autograd may hand it to another stream, and then guards only the wrapper's memory."""
        if self.whole.is_cuda:
            self.whole.record_stream(torch.cuda.current_stream(self.whole.device))
        return self.whole
