"""`nn.Linear` with a 2:4 weight, for training."""

import functools
import itertools
import warnings
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

from ops.backend.runtime.checks import one_of
from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.torch_private import version_of
from ops.sparsity import api, matrix, row_major
from ops.sparsity.gradients import MODES
from ops.sparsity.layout import ALGORITHMS
from ops.sparsity.linear import walk
from ops.sparsity.linear.operations import on_nested_rows
from ops.sparsity.linear.stored import Unconvertible
from ops.sparsity.matrix import Matrix

BY_MAGNITUDE = "largest_abs_values_greedy"
GRADIENTS = ("24dense", "ste")


class _Packed(NamedTuple):
    weight: Tensor
    stamp: tuple[object, ...]
    copy: Tensor | None
    matrix: Matrix


class _OptimizerSteps:
    """A fused optimizer writes to a weight without changing its version."""

    def __init__(self) -> None:
        self.count, counter = 0, itertools.count(1)
        register_optimizer_step_post_hook(lambda *_: setattr(self, "count", next(counter)))


_steps = functools.cache(_OptimizerSteps)


class Sparse24Linear(nn.Linear):
    """It has `nn.Linear`'s arguments, parameters and state, and multiplies by the largest half of its weight.

    The packed weight is kept until the weight changes. With `gradient="ste"`, pruned weights learn too.
    """

    gradient = GRADIENTS[0]
    _packed: _Packed | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        gradient: str = GRADIENTS[0],
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.gradient = one_of("gradient", gradient, GRADIENTS)
        self._hook = self.register_forward_pre_hook(_must_be_called)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested and input.layout is torch.strided:
            return on_nested_rows(self.forward, input)
        weight, kind = self.weight, input.device.type
        is_cast = not input.is_meta and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if is_cast else weight.dtype
        if input.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"input has the shape {list(input.shape)}, but in_features is {weight.shape[1]}")
        if not is_cast and input.dtype != dtype:
            raise ValueError(f"input is {input.dtype}, but the layer is {dtype}")
        # A graph must pack the weight each time that it runs.
        if is_traced(weight) or not self._can_keep(weight):
            return functional.linear(
                input, api.sparsify24(weight.to(dtype), BY_MAGNITUDE, self.gradient), self.bias
            )
        return row_major.linear(input, weight, self._pack(weight, dtype), self.bias, MODES[self.gradient])

    def train(self, mode: bool = True) -> Self:
        self._packed = None
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gradient={self.gradient}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_packed"}

    def _can_keep(self, weight: Tensor) -> bool:
        is_plain = type(weight) is nn.Parameter and weight.dtype in matrix.DTYPES
        return is_plain and not (weight.is_cuda and torch.cuda.is_current_stream_capturing())

    def _pack(self, weight: Tensor, dtype: torch.dtype) -> Matrix:
        """A write through `.data` leaves no mark, so the weight is also compared with a copy.

        That would make the host wait for a GPU. So there, once an optimizer is at work, the packed weight
        serves only the micro-batches that add to one gradient.
        """
        packed, values, steps = self._packed, weight.detach(), _steps().count
        stamp = version_of(weight), steps, weight.data_ptr(), dtype, torch.is_inference_mode_enabled()
        if packed and packed.weight is weight and packed.stamp == stamp:
            is_accumulating = self.training and weight.grad is not None
            if is_accumulating if packed.copy is None else torch.equal(values, packed.copy):
                return packed.matrix
        held = matrix.sparsified(values.to(dtype), ALGORITHMS[BY_MAGNITUDE], self.training)
        self._packed = _Packed(weight, stamp, None if weight.is_cuda and steps else values.clone(), held)
        return held


def _must_be_called(module: nn.Module, args: Any) -> None:
    """Unless a layer has a hook, the fast path of torch's transformers reads its weight and skips it."""


def swap_sparse24_(
    model: nn.Module, filter_fn: walk.Filter | None = None, *, gradient: str = GRADIENTS[0]
) -> nn.Module:
    """Makes a `Sparse24Linear` of each layer for which `filter_fn(module, name)` holds. Returns the model.

    By default those are the plain linear layers that are not tied to an embedding. Their parameters stay
    the same objects, so an optimizer keeps working. After an error the model is as it was.
    """
    gradient, found = one_of("gradient", gradient, GRADIENTS), walk.matches(model, filter_fn)
    found = [one for one in found if filter_fn or type(one.module) in (nn.Linear, Sparse24Linear)]
    for match in found:
        with walk.naming(match):
            if type(match.module) not in (nn.Linear, Sparse24Linear):
                raise Unconvertible(f"it is a {type(match.module).__name__}, not a plain nn.Linear")
            if (dtype := match.module.weight.dtype) not in matrix.DTYPES:
                raise Unconvertible(f"its weight is {dtype}, not half, bfloat16 or float")
    if not found:
        cause = "filter_fn chose none" if filter_fn else "it has no plain, untied nn.Linear"
        warnings.warn(f"no layer of this {type(model).__name__} was changed: {cause}", stacklevel=2)
    for match in found:
        if type(match.module) is nn.Linear:
            match.module.__class__ = Sparse24Linear
            vars(match.module)["_hook"] = match.module.register_forward_pre_hook(_must_be_called)
        vars(match.module)["gradient"] = gradient
    return model


@torch.no_grad()
def unswap_sparse24_(model: nn.Module) -> nn.Module:
    """Makes each `Sparse24Linear` an `nn.Linear` whose pruned weights are zero, as `sparsify_` takes it."""
    found = walk.matches(model, lambda module, name: isinstance(module, Sparse24Linear))
    for match in found:
        with walk.naming(match):
            walk.matrix_of(match.module)  # which refuses a parametrised one
    layers = {one.module for one in found if isinstance(one.module, Sparse24Linear)}
    for weight in {id(layer.weight): layer.weight for layer in layers}.values():
        weight.copy_(api.sparsify24(weight, BY_MAGNITUDE))
    for layer in layers:
        vars(layer).pop("_hook").remove()
        for name in ("gradient", "_packed"):
            vars(layer).pop(name, None)
        object.__setattr__(layer, "__class__", nn.Linear)
    return model
