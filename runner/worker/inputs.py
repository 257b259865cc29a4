"""Makes a case's arguments from the op's `inputs`."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.core.errors import UsageError, describe, suggest
from runner.worker import randomness
from runner.worker.arguments import extent
from runner.worker.impls.lookup import find
from runner.worker.op_case import OpCase

# Floats from a file or from a Python caller cannot be drawn again. Scaling gives fresh ones
# with the same signs, order and zeros.
FRESH_SCALE = 0.75


def make(inputs: Any, case: OpCase, fresh: bool, fixed: tuple[int, ...] = ()) -> tuple[Any, ...]:
    randomness.seed(case)
    if not isinstance(inputs, list):
        made = find(inputs)(case)
        return tuple(made) if isinstance(made, tuple | list) else (made,)
    return tuple(_argument(entry, case, fresh and place not in fixed) for place, entry in enumerate(inputs))


def entries(inputs: Any) -> Iterator[dict[str, Any]]:
    if isinstance(inputs, list):
        for inner in inputs:
            yield from entries(inner)
    elif isinstance(inputs, dict):
        yield inputs


def read_file(entry: dict[str, Any]) -> torch.Tensor:
    """Neither reader runs code from the file."""
    path = Path(entry["file"])
    try:
        if path.suffix.lower() == ".npy":
            array = np.load(path, allow_pickle=False)
            content = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        message = describe(error)
        if isinstance(error, pickle.UnpicklingError) or "pickle" in message:
            message = "it holds pickled objects or is damaged, and only plain tensors are loaded"
        raise UsageError(f"cannot load {path}: {message}") from None

    if isinstance(content, dict):
        key = entry.get("key", next(iter(content)) if len(content) == 1 else None)
        if key not in content:
            raise UsageError(f"{path}: `key` must name one of its tensors{suggest(key, map(str, content))}")
        content = content[key]
    elif "key" in entry:
        raise UsageError(f"{path} has no keys, so leave out `key`")
    if not isinstance(content, torch.Tensor):
        raise UsageError(f"{path} holds a {type(content).__name__}, not a tensor")
    return content.detach()


def _argument(entry: Any, case: OpCase, fresh: bool) -> Any:
    if isinstance(entry, list):
        return [_argument(inner, case, fresh) for inner in entry]
    if "field" in entry or "value" in entry:
        return case.fill(entry.get("value", entry))
    dtype = getattr(torch, entry["dtype"]) if "dtype" in entry else case.dtype
    if "size" in entry:
        tensor = _draw(entry, case, dtype)
    else:
        tensor = read_file(entry)
        if tensor.is_floating_point() and dtype.is_floating_point and fresh and not entry.get("fixed"):
            tensor = tensor.double() * FRESH_SCALE
        dtype = dtype if tensor.is_floating_point() or "dtype" in entry else tensor.dtype
        tensor = to_dtype(tensor, dtype).to(case.device, copy=True)  # a copy can be given a guard zone
    return tensor.requires_grad_(entry.get("requires_grad", False))


def range_of(entry: dict[str, Any], case: OpCase) -> tuple[Any, Any]:
    low, high = _numbers(entry.get("range", [0, 2 if entry.get("dtype") == "bool" else 1]), case)
    return low, high


def cast_within(values: torch.Tensor, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    """Rounding must not carry a value out of its range."""
    steps = torch.linspace(low, high, 4097, dtype=torch.float64, device="cpu").to(dtype).double()
    if not len(inside := steps[(steps >= low) & (steps < high)]):
        return values.to(dtype)
    rounded = values.to(dtype).to(values.dtype)
    rounded.masked_fill_(rounded < low, float(inside[0])).masked_fill_(rounded >= high, float(inside[-1]))
    return rounded.to(dtype)


def _numbers(written: list[Any], case: OpCase) -> list[Any]:
    return [case.shape[n] if isinstance(n, str) else n for n in written]


def _draw(entry: dict[str, Any], case: OpCase, dtype: torch.dtype) -> torch.Tensor:
    """Floats are drawn in float32 at least: `uniform_` in bfloat16 gives one exact zero in 500."""
    size, strides = _numbers(entry["size"], case), _numbers(entry.get("strides", []), case)
    drawn_as = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    # Strides may leave gaps or overlap, so the values are drawn for the memory beneath them.
    tensor = torch.empty([extent(size, strides)] if strides else size, dtype=drawn_as, device=case.device)
    match entry["distribution"]:
        case "normal":
            tensor.normal_(entry.get("mean", 0), entry.get("std", 1))
        case "lognormal":
            tensor.log_normal_(entry.get("mean", 0), entry.get("std", 1))
        case "uniform" if dtype.is_floating_point:
            tensor = cast_within(tensor.uniform_(*range_of(entry, case)), *range_of(entry, case), dtype)
        case "uniform":
            tensor.random_(*range_of(entry, case))
        case constant:
            tensor.fill_(constant == "ones")
    tensor = to_dtype(tensor, dtype)
    return tensor.as_strided(size, strides).detach() if strides else tensor


def to_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An 8-bit float that overflows is NaN, so those saturate."""
    if dtype.is_floating_point and dtype.itemsize == 1 and tensor.dtype != dtype:
        tensor = tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return tensor.to(dtype)
