"""Argument checks for public functions. Each error names the argument."""

import functools
import importlib.util
import numbers
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any, TypeVar

import torch

from ops.backend.runtime.torch_private import TRACED

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int64, torch.int32)

Choice = TypeVar("Choice")
_INTEGERS, _REALS = (int, numbers.Integral, torch.SymInt), (int, float, numbers.Real, torch.SymFloat)

CUDA_INSTALL_HINT = "pip install 'numba-cuda[cu13]' (opsweep's `cuda` extra, or `cuda12` for CUDA 12)"


def dense(
    name: str,
    tensor: torch.Tensor,
    dtypes: Collection[torch.dtype] | None,
    device: torch.device | None = None,
    traceable: bool = False,
) -> torch.Tensor:
    """Returns `tensor` if a kernel that has no backward pass can take it. `traceable` admits a trace's."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, and this operator has none: pass {name}.detach()")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")
    if tensor.is_nested or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if traceable and type(tensor) in TRACED:
            return tensor
        kind = "nested tensor" if tensor.is_nested else type(tensor).__name__
        raise TypeError(f"{name} must be a plain tensor, not a {kind}")
    return tensor


def listed(name: str, values: Iterable[Any]) -> list[Any]:
    if not isinstance(values, Iterable) or (isinstance(values, torch.Tensor) and not values.ndim):
        raise TypeError(f"{name} must be a sequence, not {type(values).__name__}")
    return list(values.tolist() if isinstance(values, torch.Tensor) else values)


def integer(name: str, value: int, least: int) -> int:
    if not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value if isinstance(value, torch.SymInt) else int(value)


def real(name: str, value: float) -> float:
    if not isinstance(value, _REALS):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if value != value:
        raise ValueError(f"{name} must not be NaN")
    return float(value)


def one_of(name: str, value: Choice, choices: Collection[Choice]) -> Choice:
    """Words match in any case."""
    given = value.lower() if isinstance(value, str) else value
    for choice in choices:
        if isinstance(given, (type(choice), *_INTEGERS)) and given == choice:
            return choice
    raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


@functools.cache
def kernels_for(family: str, device: torch.device) -> ModuleType:
    """The module of `family` that holds the kernels for `device`, imported at first use."""
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise ValueError(f"{family} runs on the CPU and on NVIDIA GPUs, not on {device}")
    if device.type == "cuda" and (missing := missing_for_cuda()):
        raise ImportError(missing)
    return importlib.import_module(f"{family}.{device.type}")


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether it is on a kind of device that the library serves."""
    return tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)


def missing_for_cuda() -> str | None:
    """Why CUDA kernels cannot be compiled and run, if they cannot."""
    if torch.version.hip:
        return "Numba-CUDA kernels need an NVIDIA GPU, and this torch is built for ROCm"
    if importlib.util.find_spec("numba_cuda") is None:
        return f"CUDA kernels need Numba-CUDA: {CUDA_INSTALL_HINT}"
    return None
