"""Repeats a GPU layer's call that has passed its checks. In eager decoding, a layer's time is the host's."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.tma_tiles import ALIGNMENT
from ops.backend.runtime.torch_private import current_gpu, in_forward_ad, tensor_guard
from ops.sparsity.linear import formats
from ops.sparsity.linear.stored import Stored
from ops.sparsity.linear.weight import SparseWeight

MOST_CALLS = 4096
_PARTS = {kind: operator.attrgetter(form.parts[-1], *form.parts) for kind, form in formats.FORMATS.items()}
# A test of the input and the bias, their GPU, and the launch. None of it keeps a tensor or its values.
_known: dict[tuple[Any, ...], tuple[Callable[..., bool], int, Callable[..., Tensor]]] = {}


def remember(input: Tensor, weight: SparseWeight, stored: Stored, bias: Tensor | None) -> None:
    """After a call that autograd did not record."""
    if not input.is_nested and (plan := formats.direct_plan(input, stored, bias)):
        if len(_known) >= MOST_CALLS:
            _known.clear()
        given = [input] if bias is None else [input, bias]
        fits = tensor_guard(given, [list(one.shape) for one in given])
        _known[_key(input, weight, bias)] = fits, input.get_device(), plan


def repeated(input: Tensor, weight: SparseWeight, bias: Tensor | None) -> Tensor | None:
    """The result, if such a call is remembered."""
    if is_traced(input) or not _known or input.is_nested or (bias is not None and bias.is_nested):
        return None
    if not (known := _known.get(_key(input, weight, bias))):
        return None
    fits, gpu, plan = known
    if not (fits(input) if bias is None else fits(input, bias)) or input.data_ptr() % ALIGNMENT:
        return None
    is_plain = not (in_forward_ad() or torch.is_autocast_enabled("cuda" if gpu >= 0 else "cpu"))
    return plan(input, bias) if is_plain and (gpu < 0 or gpu == current_gpu()) else None


def _key(input: Tensor, weight: SparseWeight, bias: Tensor | None) -> tuple[Any, ...]:
    """A weight that is yet to be checked may lie where a remembered one did."""
    last, *parts = _PARTS[weight.kind](weight)
    form = weight.kind, weight.run, weight.shape, weight.dtype, weight.is_transposed, last.numel()
    state = bias is None, torch.is_grad_enabled(), formats.is_unvalidated(last)
    return form, state, input.shape, *map(Tensor.data_ptr, parts)
