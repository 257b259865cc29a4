"""`op=sp24`: its inputs, counts and checks, and our impl."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case
from ops.sparsity import api, reference


def inputs(case: Case) -> tuple[Tensor, ...]:
    """A matrix, and for the `apply` variants another that gives the pattern."""
    random, shape = (
        torch.Generator(case.device).manual_seed(case.seed),
        (case.shape["rows"], case.shape["cols"]),
    )
    x = _without_ties(torch.randn(shape, generator=random, dtype=case.dtype, device=case.device))
    if not case.variant.startswith("apply"):
        return (x,)
    values = torch.randn(shape, generator=random, dtype=case.dtype, device=case.device)
    return values.t().contiguous().t() if case.variant == "apply_dense_t" else values, x


def _without_ties(x: Tensor) -> Tensor:
    """A cell's last four bits become its index in the tile, since libraries break ties differently."""
    bits = x.view(torch.int16 if x.dtype.itemsize == 2 else torch.int32)
    rows, cols = ((torch.arange(side, device=x.device) % 4).to(bits.dtype) for side in x.shape)
    return (bits & ~15 | 4 * rows[:, None] + cols).view(x.dtype)


def expected_apply(values: Tensor, ranked: Tensor) -> Tensor:
    return values.where(reference.mask(ranked), 0)


def our_apply(case: Case, values: Tensor, ranked: Tensor) -> Callable[[], Tensor]:
    return functools.partial(api.sparsify24_like, values, api.sparsify24(ranked), out_dense=True)


def torch_apply(case: Case, values: Tensor, ranked: Tensor) -> Callable[[], Tensor]:
    kept, zero = reference.mask(ranked), values.new_zeros(())
    return lambda: torch.where(kept, values, zero, out=values.new_empty(values.shape))


def check_both_ways(got: Any, want: Tensor, args: tuple[Tensor, ...]) -> str | None:
    """Each direction is decoded from its own buffer."""
    if got.dtype != torch.float32 and len(got.matrix.forms) != 2:
        return "the transpose was not written"
    for name, result, expected in (("matrix", got, want), ("transpose", got.t(), want.t())):
        if wrong := int((result.to_dense() != expected).sum()):
            return f"{wrong} elements of the {name} are wrong"
    return None


def bytes_moved(case: Case) -> float:
    """A mask takes a bit for each element, and so do the positions of each compressed direction."""
    elements, size = int(case.shape["rows"] * case.shape["cols"]), case.dtype.itemsize
    bits = {"clone": 0, "sparsify": 3 if size == 2 else 1}.get(case.variant, 1)
    return elements * (2 * size + bits / 8)
