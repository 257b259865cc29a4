"""Makes a case's arguments from the op's `inputs`."""

import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.core.errors import UsageError, describe, suggest
from runner.worker import randomness
from runner.worker.arguments import extent, unexpanded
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
    device = torch.device(entry.get("device", case.device))
    if "file" not in entry:
        tensor = _draw(entry, case, dtype, device)
    else:
        tensor = read_file(entry)
        if tensor.is_floating_point() and dtype.is_floating_point and fresh and not entry.get("fixed"):
            tensor = tensor.double() * FRESH_SCALE
        dtype = dtype if tensor.is_floating_point() or "dtype" in entry else tensor.dtype
        tensor = to_dtype(tensor, dtype).to(device, copy=True)  # a copy can be given a guard zone
        if "size" in entry:
            size, strides = _layout(entry, case)
            if tensor.numel() != (needed := extent(size, strides) if strides else math.prod(size)):
                raise UsageError(
                    f"{entry['file']} has {tensor.numel():,} values, and its `size` needs {needed:,}"
                )
            tensor = (
                tensor.flatten().as_strided(size, strides) if strides else tensor.reshape(size)
            ).detach()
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


def _layout(entry: dict[str, Any], case: OpCase) -> tuple[list[int], list[int]]:
    return _numbers(entry["size"], case), _numbers(entry.get("strides", []), case)


def _draw(entry: dict[str, Any], case: OpCase, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Floats are drawn in float32 at least: `uniform_` in bfloat16 gives one exact zero in 500."""
    size, strides = _layout(entry, case)
    drawn_as = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    # Strides may leave gaps or overlap, so the values are drawn for the memory beneath them.
    tensor = torch.empty([extent(size, strides)] if strides else size, dtype=drawn_as, device=device)
    match entry["distribution"]:
        case "normal":
            tensor.normal_(entry.get("mean", 0), entry.get("std", 1))
        case "lognormal":
            tensor.log_normal_(entry.get("mean", 0), entry.get("std", 1))
        case "uniform" if dtype.is_floating_point:
            tensor = cast_within(tensor.uniform_(*range_of(entry, case)), *range_of(entry, case), dtype)
        case "uniform" | "ascending" | "distinct":
            tensor.random_(*range_of(entry, case))
        case constant:
            tensor.fill_(constant == "ones")
    tensor = to_dtype(tensor, dtype)
    tensor = tensor.as_strided(size, strides).detach() if strides else tensor
    if (own := unexpanded(tensor)).numel():
        if order := _ORDERS.get(entry["distribution"]):
            own.copy_(order(torch.atleast_1d(own.squeeze()), *range_of(entry, case)).reshape(own.shape))
        if "masked" in entry:
            _mask(own, **entry["masked"])
    return tensor


def _ascending(like: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """In even steps from the first of the range to its last, in each row."""
    count = like.shape[-1]
    return (low + torch.arange(count) * (high - 1 - low) // max(count - 1, 1)).expand(like.shape)


def _distinct(like: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """In the whole tensor if the range has enough values, and otherwise in each row."""
    count = like.numel() if high - low >= like.numel() else like.shape[-1]
    if high - low < count:
        raise UsageError(f"the range [{low}, {high}] has fewer than {count} distinct values")
    rows = like.numel() // count
    edges = low + torch.arange(count + 1) * (high - low) // count  # one value lies between each two
    values = edges[:-1] + torch.randint(2**62, (rows, count)) % edges.diff()
    return values.gather(1, torch.rand(rows, count).argsort())


_ORDERS = {"ascending": _ascending, "distinct": _distinct}


def _mask(tensor: torch.Tensor, value: float, share: float = 0, above: int | None = None) -> None:
    """The first of each row is taken last, since attention needs one position in each."""
    if above is None:
        order = torch.rand(tensor.shape, device=tensor.device)
        torch.atleast_1d(order.squeeze())[..., 0] += 1
        hidden = torch.zeros_like(order, dtype=torch.bool)
        hidden.view(-1)[order.view(-1).topk(round(share * order.numel()), largest=False, sorted=False)[1]] = (
            True
        )
    else:
        hidden = torch.ones(tensor.shape[-2:], dtype=torch.bool, device=tensor.device).triu(above + 1)
    if tensor.is_floating_point() and math.isfinite(value):
        value = max(value, torch.finfo(tensor.dtype).min)
    tensor.masked_fill_(hidden, value)


def to_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An 8-bit float that overflows is NaN, so those saturate."""
    if dtype.is_floating_point and dtype.itemsize == 1 and tensor.dtype != dtype:
        tensor = tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return tensor.to(dtype)
