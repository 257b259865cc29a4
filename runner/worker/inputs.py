"""Makes a case's arguments from the op's `inputs`."""

import pickle
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.core.errors import UsageError, describe, suggest
from runner.worker.arguments import extent
from runner.worker.impls.lookup import find
from runner.worker.op_case import OpCase

# Floats from a file or from a Python caller cannot be drawn again. Scaling gives fresh ones
# with the same signs, order and zeros.
FRESH_SCALE = 0.75


def make(inputs: Any, case: OpCase, fresh: bool) -> tuple[Any, ...]:
    random.seed(case.seed)
    np.random.seed(case.seed % 2**32)
    torch.default_generator.manual_seed(case.seed)
    if case.device.type == "cuda":
        torch.cuda.manual_seed(case.seed)
    if not isinstance(inputs, list):
        made = find(inputs)(case)
        return tuple(made) if isinstance(made, tuple | list) else (made,)
    return tuple(_argument(entry, case, fresh) for entry in inputs)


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
        if tensor.is_floating_point() and dtype.is_floating_point and fresh:
            tensor = tensor * FRESH_SCALE
        tensor = tensor.to(
            case.device, dtype if tensor.is_floating_point() or "dtype" in entry else tensor.dtype
        )
    return tensor.requires_grad_(entry.get("requires_grad", False))


def _draw(entry: dict[str, Any], case: OpCase, dtype: torch.dtype) -> torch.Tensor:
    def numbers(key: str, default: list[int]) -> list[Any]:
        return [case.shape[n] if isinstance(n, str) else n for n in entry.get(key, default)]

    size, strides = numbers("size", []), numbers("strides", [])
    # Strides may leave gaps or overlap, so the values are drawn for the memory beneath them.
    tensor = torch.empty([extent(size, strides)] if strides else size, dtype=dtype, device=case.device)
    match entry["distribution"]:
        case "normal":
            tensor.normal_(entry.get("mean", 0), entry.get("std", 1))
        case "lognormal":
            tensor.log_normal_(entry.get("mean", 0), entry.get("std", 1))
        case "uniform" if dtype.is_floating_point:
            tensor.uniform_(*numbers("range", [0, 1]))
        case "uniform":
            tensor.random_(*numbers("range", [0, 2]))
        case constant:
            tensor.fill_(constant == "ones")
    return tensor.as_strided(size, strides).detach() if strides else tensor
