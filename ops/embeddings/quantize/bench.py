"""Benchmark inputs, the choice of public function, and the check of bytes that need not be exact."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ops.backend.case import Case, chosen
from ops.embeddings.quantize import api, reference, torch_form
from ops.embeddings.quantize.layout import BITS, packed_bytes

# Beyond half a step: a few roundings to float16, as a share of the largest value.
SLACK = 2e-3


def cycled(case: Case, field: str) -> list[Any]:
    """A value for each table, from a field that has one value or a list to repeat."""
    values = case.shape[field] if isinstance(case.shape[field], list) else [case.shape[field]]
    if not values or case.shape["tables"] < 1:
        raise ValueError(f"there must be at least one table, and {field} must not be empty")
    return list(itertools.islice(itertools.cycle(values), case.shape["tables"]))


def dims_of(case: Case) -> list[int]:
    dims = cycled(case, "dims")
    if not all(type(dim) is int and dim > 0 for dim in dims):
        raise ValueError(f"dims must be a count above 0, or a list of them, not {case.shape['dims']!r}")
    return dims


def inputs(case: Case) -> tuple[Any, ...]:
    """Normal values, with another mean and spread in each row."""
    dims, bits, batch = dims_of(case), chosen(case, "bits", BITS), case.shape["batch"]
    random = torch.Generator(case.device).manual_seed(case.seed)
    x = torch.randn(batch, sum(dims), generator=random, device=case.device)
    mean, spread = torch.rand(2, batch, 1, generator=random, device=case.device)
    x = x.mul_(spread + 1).add_(mean - 0.5).to(case.dtype)
    return (
        (x, dims, bits)
        if case.variant == "quantize"
        else (torch_form.quantize(x, dims, bits), dims, bits, case.dtype)
    )


def ours(case: Case, given: Tensor, dims: Sequence[int], *rest: Any) -> Callable[[], Tensor]:
    if len(dims) > 1:
        return functools.partial(
            api.dequantize_tables if rest[1:] else api.quantize_tables, given, dims, *rest
        )
    if case.variant == "quantize":
        return functools.partial(api.quantize_rowwise, given, *rest)
    return functools.partial(api.dequantize_rowwise, given, *rest, *dims)


def check_roughly(got: Any, want: Tensor, args: tuple[Any, ...]) -> str | dict[str, float]:
    """For an impl whose division or rounding is not exact."""
    return check_quantized(got, args[0], args[1], args[2], packed=True)


def check_quantized(
    got: Any, exact: Tensor, dims: Sequence[int], bits: int, packed: bool
) -> str | dict[str, float]:
    """Each value, once restored, must be within half of its row's step of `exact`."""
    width = sum(packed_bytes(dim, bits) for dim in dims) if packed else sum(dims)
    if problem := shape_or_dtype_error(got, (len(exact), width), torch.uint8 if packed else torch.float16):
        return problem
    if not exact.numel():
        return {"max_error": 0.0}
    restored = reference.restore(got, dims, bits, torch.float32) if packed else got
    slack, worst = SLACK * float(exact.abs().max()), 0.0
    tables = zip(restored.split(list(dims), 1), exact.to(got.device).split(list(dims), 1), strict=True)
    for table, (ours, theirs) in enumerate(tables):
        theirs = theirs.float()
        allowed = (theirs.amax(1, keepdim=True) - theirs.amin(1, keepdim=True)) / (2**bits - 1) / 2 + slack
        error = (ours - theirs).abs()
        if (bad := ~(error <= allowed)).any():
            row, column = bad.nonzero()[0].tolist()
            return (
                f"value {column} of table {table} in row {row} is {float(ours[row, column]):.6g}, "
                f"expected {float(theirs[row, column]):.6g} within {float(allowed[row]):.3g}"
            )
        worst = max(worst, float(error.max()))
    return {"max_error": worst}


def shape_or_dtype_error(got: Any, shape: Sequence[int], dtype: torch.dtype) -> str | None:
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (tuple(shape), dtype):
        found = f"{got.dtype} of shape {list(got.shape)}" if isinstance(got, Tensor) else type(got).__name__
        return f"the result is {found}, expected {dtype} of shape {list(shape)}"
    return None
