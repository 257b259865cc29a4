"""xformers' kernels, as rivals. Its sparse products do not run on Hopper, so it has no MLP here."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case
from ops.backend.runtime.peers import why_not_loaded

# Built for another torch, it still imports, but registers no operator.
_NEEDED = "xformers.ops.sp24:", "torch:ops.xformers.sparse24_sparsify_both_ways"
_ADVICE = "xformers 0.0.35 fits CUDA builds of torch from 2.10, so pip install xformers==0.0.35"


def sparsify(case: Case, x: Tensor) -> Callable[[], Tensor]:
    return functools.partial(_sp24().sparsify24, x)


def apply(case: Case, values: Tensor, ranked: Tensor) -> Callable[[], Tensor]:
    return functools.partial(_sp24().sparsify24_like, values, _sp24().sparsify24(ranked), out_dense=True)


def check_sparsify(got: Any, want: Tensor, args: tuple[Tensor, ...]) -> str | None:
    """Its own way to a dense tensor is a product, so this checks the mask and each group's sum."""
    if not torch.equal(_sp24().sparsify24_like(args[0], got, out_dense=True), want):
        return "the mask is wrong"
    for packed, expected in ((got.packed, want), (got.packed_t, want.t())):
        if not torch.equal(packed.reshape(-1, 2).float().sum(1), expected.reshape(-1, 4).float().sum(1)):
            return "the packed values are wrong"
    return None


def skip(case: Case) -> str | None:
    if case.shape["rows"] % 64 or case.shape["cols"] % 64:
        return "xformers checks no bounds, and is given only sides that are multiples of 64"
    return why_not_loaded("xformers", _ADVICE, *_NEEDED)


def _sp24() -> Any:
    return importlib.import_module("xformers.ops.sp24")
