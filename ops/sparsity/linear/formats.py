"""Each kind of compressed weight, with its functions and the names of its parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ops.backend.runtime.checks import kernels_for
from ops.backend.runtime.tma_tiles import is_hopper
from ops.sparsity.linear import block, quantized, semi
from ops.sparsity.linear.stored import StoragePlan, Stored
from ops.sparsity.linear.tiling import takes

# int8 products are summed in 32 bits.
MOST_INT8_INPUTS = 2**18
_unvalidated = WeakIdKeyDictionary()


class Format(NamedTuple):
    store: Callable[[Tensor, int], Stored]
    plan: Callable[[Stored], StoragePlan]
    check: Callable[[Stored], None]  # of the values that say where the others are
    dense: Callable[[Stored], Tensor]
    linear: Callable[[Tensor, Stored, Tensor | None], Tensor]  # where no kernel can serve
    fallback: Callable[[torch.device, torch.dtype], str]  # what it does instead of a sparse product
    parts: tuple[str, ...]


QUANTIZED = Format(
    quantized.store,
    quantized.plan,
    quantized.check,
    quantized.dense,
    quantized.linear,
    quantized.fallback,
    ("codes", "positions", "scales"),
)
FORMATS = {
    "semi": Format(
        semi.store, semi.plan, semi.check, semi.dense, semi.linear, semi.fallback, ("compressed",)
    ),
    "block": Format(
        block.store,
        block.plan,
        block.check,
        block.dense,
        block.linear,
        block.fallback,
        ("blocks", "starts", "columns"),
    ),
    "int8": QUANTIZED,
    "int4": QUANTIZED,
}


def mark_unvalidated(stored: Stored) -> None:
    """For a weight from a file, whose values may not be read yet. `validate_loaded` checks them later."""
    _unvalidated[stored.parts[-1]] = True


def is_unvalidated(last_part: Tensor) -> bool:
    return bool(_unvalidated) and last_part in _unvalidated


def validate_loaded(stored: Stored) -> None:
    if is_unvalidated(stored.parts[-1]) and not stored.parts[-1].is_meta:
        FORMATS[stored.kind].check(stored)
        _unvalidated.pop(stored.parts[-1], None)


def linear(x: Tensor, stored: Stored, bias: Tensor | None) -> Tensor:
    validate_loaded(stored)
    if has_kernel(x.device, *stored[:4]) and x.shape[0]:
        result: Tensor = _kernels(x.device).linear(x, stored, bias)
        return result
    return FORMATS[stored.kind].linear(x.resolve_neg(), stored, bias)


def direct_plan(x: Tensor, stored: Stored, bias: Tensor | None) -> Callable[..., Tensor] | None:
    """That of a GPU's kernel, where one takes these arguments as they are."""
    if has_kernel(x.device, *stored[:4]) and x.numel() and hasattr(_kernels(x.device), "direct_plan"):
        plan: Callable[..., Tensor] | None = _kernels(x.device).direct_plan(x, stored, bias)
        return plan
    return None


def fallback(stored: Stored) -> str | None:
    """What `linear` does instead of a sparse product, if it does."""
    device = stored.parts[0].device
    if has_kernel(device, *stored[:4]):
        return None
    instead = FORMATS[stored.kind].fallback(device, stored.dtype)
    if device.type != "cuda":
        return instead
    return f"{instead}, since the kernel needs {_unmet_need(device, *stored[:4])}"


def _unmet_need(
    device: torch.device, kind: str, shape: tuple[int, int], dtype: torch.dtype, size: int
) -> str | None:
    if device.type == "cpu" and all(shape):
        return None
    sizes = (
        "blocks of 16, 32 or a multiple of 64"
        if kind == "block"
        else "groups of 32, 64, 128 or a multiple of 256"
    )
    needs = {
        "half or bfloat16": dtype.itemsize == 2,
        "a Hopper GPU": is_hopper(device),
        sizes: takes(kind, size),
        "some inputs and outputs": all(shape),
        f"at most {MOST_INT8_INPUTS} inputs": kind != "int8" or shape[1] <= MOST_INT8_INPUTS,
    }
    return next((need for need, met in needs.items() if not met), None)


@functools.cache
def has_kernel(*layer: Any) -> bool:
    return not _unmet_need(*layer)


_kernels = functools.cache(functools.partial(kernels_for, "ops.sparsity.linear"))
