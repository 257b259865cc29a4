"""The `case` that an op's functions are given."""

from dataclasses import dataclass, field
from typing import Any

import torch

from runner.core.case import Case
from runner.core.errors import suggest


class Fields(dict[str, Any]):
    """A shape's fields, as `shape["rows"]` or `shape.rows`."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"the shape has no field {name}{suggest(name, self)}")

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None


@dataclass(frozen=True)
class OpCase:
    op: str
    variant: str
    shape: Fields
    dtype: torch.dtype
    device: torch.device
    seed: int
    threads: int
    queue: Any = None  # on a device that torch cannot reach, where an impl queues its work
    problem: str | None = None  # the path of the file or folder that the op names as its `problem`
    params: dict[str, Any] = field(default_factory=dict)  # the impl's, where the function serves one impl

    @classmethod
    def of(cls, case: Case, device: torch.device, queue: Any) -> "OpCase":
        dtype, threads = getattr(torch, case.dtype.torch), case.settings["threads"]
        return cls(
            case.op, case.variant, Fields(case.shape), dtype, device, case.seed, threads, queue, case.problem
        )

    def fill(self, value: Any) -> Any:
        """Replaces each `{field: NAME}` by that field, and each `{torch: NAME}` by torch's constant."""
        if isinstance(value, dict):
            if value.keys() == {"field"}:
                return self.shape[value["field"]]
            if value.keys() == {"torch"}:
                return self.device if value["torch"] == "device" else getattr(torch, value["torch"])
            return {key: self.fill(inner) for key, inner in value.items()}
        return [self.fill(inner) for inner in value] if isinstance(value, list) else value
