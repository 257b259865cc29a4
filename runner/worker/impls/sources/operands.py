"""What a source's function is given: the addresses of tensors, and scalars."""

import struct
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.core.case import SCALARS, Source
from runner.core.expressions import Expression, evaluate
from runner.worker.arguments import is_dense


@dataclass(frozen=True)
class Operand:
    name: str  # as `args` has it
    kind: str  # a tensor's dtype or one of `SCALARS`. An input that is a number has `int` or `float`
    place: int | None = None  # of a tensor, among the inputs and then the outputs
    value: Any = 0  # of a scalar

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}{' tensor' * (self.place is not None)})"


def operands_of(
    source: Source, args: tuple[Any, ...], outputs: list[Tensor], names: dict[str, Any], device: torch.device
) -> list[Operand]:
    known = [*(f"in{n}" for n in range(len(args))), *(f"out{n}" for n in range(len(outputs)))]

    def named(name: str) -> Operand:
        if name not in known:
            raise TypeError(f"there is no {name}; the inputs count from 0, and there are {len(args)}")
        value = (*args, *outputs)[place := known.index(name)]
        if isinstance(value, int | float):
            return Operand(name, "float" if isinstance(value, float) else "int", value=value)
        if not (isinstance(value, Tensor) and is_dense(value)):
            raise TypeError(f"{name} is a {type(value).__name__}, and a source takes tensors and numbers")
        if place < len(args) and value.device != device:
            raise TypeError(f"{name} is on {value.device}, and the kernel runs on {device}")
        return Operand(name, str(value.dtype).removeprefix("torch."), place)

    return [
        named(one) if isinstance(one, str) else scalar(str(one[1]), one[0], evaluate(one[1], names))
        for one in (known if source.args is None else source.args)
    ]


def scalar(name: str, kind: str, value: Any) -> Operand:
    if "int" in kind and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        struct.pack(SCALARS[kind], value)
    except (struct.error, OverflowError):
        raise TypeError(f"{name} is {value!r:.40}, which is no {kind}") from None
    return Operand(name, kind, value=value)


def whole(expression: Expression, names: dict[str, Any], key: str) -> int:
    value = evaluate(expression, names)
    if not isinstance(value, int | float) or value < 0 or value != int(value):
        raise ValueError(f"{key}: `{expression}` is {value!r:.40}, and must be a whole number, 0 or more")
    return int(value)
