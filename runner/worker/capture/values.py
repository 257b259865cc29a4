"""Describes a call's arguments as a shape file holds them: a tensor by its layout and a few statistics."""

import itertools
import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.core.step import DATA
from runner.worker.arguments import extent, is_dense, unexpanded
from runner.worker.checking.closeness import MASK_BELOW
from runner.worker.checking.distribution import sampled
from runner.worker.checking.probes import MANY_ZEROS

Entry = dict[str, Any]

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_OTHERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Unreplayable(Exception):
    """Its message is the reason."""


def form(value: Any, with_floats: bool = True) -> Hashable:
    """Equal for arguments that cost the same. An optimizer's floats change at each step."""
    if isinstance(value, Tensor):
        if not is_dense(value):
            kind = "nested" if value.is_nested else "quantised" if value.is_quantized else value.layout
            raise Unreplayable(
                f"it takes a {type(value).__name__ if kind is torch.strided else f'{kind} tensor'}"
            )
        if value.dtype not in (*FLOATS, *_OTHERS, *_FLOAT8):
            raise Unreplayable(f"it takes a tensor of {value.dtype}")
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple([form(inner, with_floats) for inner in value])
    if isinstance(value, float):
        return repr(value) if with_floats else float
    if isinstance(value, (int, str, torch.device, *_CONSTANTS)) or value is None:
        return repr(value)
    raise Unreplayable(f"it takes a {type(value).__name__}")


class Describer:
    def __init__(self, folder: Path, with_data: bool) -> None:
        self._folder, self._with_data, self._numbers = folder, with_data, itertools.count(1)
        self._known: dict[Hashable, Entry] = {}

    def field(self, value: Any, key: Hashable, device: torch.device, is_read: bool = True) -> Any:
        """A tensor's values are looked at once for each `key`."""
        if isinstance(value, Tensor):
            if key not in self._known:
                self._known[key] = self._entry(value.detach(), is_read)
            return self._known[key] | ({"device": "cpu"} if value.device != device else {})
        if isinstance(value, list | tuple):
            return [self.field(inner, (key, place), device, is_read) for place, inner in enumerate(value)]
        if isinstance(value, torch.device):
            return {"torch": "device"} if value.type == device.type else value.type
        if isinstance(value, _CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), value)

    def _entry(self, tensor: Tensor, is_read: bool) -> Entry:
        entry: Entry = {"size": list(tensor.shape)}
        if tensor.stride() != torch.empty(tensor.shape, device="meta").stride():
            entry["strides"] = list(tensor.stride())
        entry["dtype"] = str(tensor.dtype).removeprefix("torch.")
        if not is_read or not tensor.numel() or tensor.is_meta:
            return entry | ({} if tensor.is_floating_point() else {"distribution": "zeros"})
        if self._with_data:
            return entry | {"file": self._saved(tensor)}
        values = unexpanded(tensor).resolve_neg()
        if values.dtype == torch.bool:
            return entry | _of_flags(values)
        values = values.float() if values.dtype in _FLOAT8 else values
        return entry | (_of_floats(values) if values.is_floating_point() else _of_integers(values))

    def _saved(self, tensor: Tensor) -> str:
        name = f"{DATA}/{next(self._numbers)}.pt"
        (self._folder / DATA).mkdir(exist_ok=True)
        memory = tensor.as_strided([extent(tensor.shape, tensor.stride())], [1])
        torch.save(memory.to("cpu", copy=True), self._folder / name)
        return name


def _of_floats(values: Tensor) -> Entry:
    """Values of one sign keep it, since they may be variances or probabilities."""
    low, high = map(float, torch.aminmax(values))
    if low <= MASK_BELOW and low < high and (low == -math.inf or (values == low).sum() > 1):
        return _of_floats(values[values != low]) | _masked(values == low, low)
    if not math.isfinite(high - low):
        return {}
    if (low := _rounded(low)) == (high := _rounded(high)):
        return {"distribution": "ones" if low else "zeros"} if low in (0, 1) else {"mean": low, "std": 0}
    some = sampled(values).double()
    entry: Entry = {"range": [low, high]}
    if low < 0 < high:
        std, mean = map(float, torch.std_mean(some, correction=0))
        entry = {"mean": _rounded(mean, 2)} if abs(mean) > std / 10 else {}
        entry["std"] = _rounded(std or high, 2)
    zeros = float((some == 0).double().mean())  # they take some kernels longer, and let others skip work
    return entry | ({"masked": {"value": 0, "share": round(zeros, 2)}} if zeros >= MANY_ZEROS else {})


def _of_integers(values: Tensor) -> Entry:
    """Indices stay within their bounds and offsets keep their ends. A lone negative value is a mark."""
    low, high = map(int, torch.aminmax(values))
    if low < 0 <= high and (least := int(values[values != low].min())) >= 0:
        return {"range": [least, high + 1]} | _masked(values == low, low)
    entry: Entry = {"range": [low, high + 1]}
    if low == high:
        return entry
    rows = values.squeeze().reshape(-1, values.squeeze().shape[-1])
    if (rows[:, 1:] >= rows[:, :-1]).all() and (rows[:, 0] == low).all() and (rows[:, -1] == high).all():
        return entry | {"distribution": "ascending"}
    if high - low >= rows.shape[1] - 1 and rows[:1024].sort().values.diff().all():
        return entry | {"distribution": "distinct"}
    return entry


def _of_flags(values: Tensor) -> Entry:
    usual = bool(torch.atleast_1d(values.squeeze())[..., 0].float().mean() >= 0.5)
    mask = _masked(values != usual, not usual) if (values != usual).any() else {}
    return {"distribution": "ones" if usual else "zeros"} | mask


def _masked(hidden: Tensor, value: float) -> Entry:
    if hidden.ndim > 1 and hidden.shape[-2] > 1:
        above = int((~hidden[(0,) * (hidden.ndim - 1)]).sum()) - 1
        if torch.equal(hidden, torch.ones_like(hidden).triu(above + 1)):
            return {"masked": {"value": value, "above": above}}
    count, total = int(hidden.sum()), hidden.numel()
    shares = (round(count / total, digits) for digits in itertools.count(1))
    return {"masked": {"value": value, "share": next(one for one in shares if round(one * total) == count)}}


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")
