"""The structured configs against which Hydra validates a job."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from runner.errors import UsageError, unknown


@dataclass
class Timing:
    """How long to measure. Times are for each impl; docs/measuring.md explains them."""

    name: str = "default"
    rounds: int = 60
    sample_s: float = 0.001
    warmup_s: float = 0.02
    precision: float = 0.02
    min_time_s: float = 0.1
    max_time_s: float = 0.25
    budget_s: float = 3.0
    timeout_s: float = 60.0
    compile_s: float = 900.0
    cache: str | None = None
    cuda_graph: bool = False
    iters: int | None = None
    warmup: int | None = None

    def validate(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float):
                positive = name in ("rounds", "iters", "timeout_s")
                if not math.isfinite(value) or value < 0 or (positive and value == 0):
                    raise UsageError(
                        f"timing.{name} must be {'above 0' if positive else '0 or more'}, not {value}"
                    )
        if self.cache not in (None, "cold", "hot"):
            raise unknown("timing.cache", self.cache, ("cold", "hot"))


@dataclass
class Device:
    name: str = "auto"
    aliases: list[str] = field(default_factory=list)
    clock: str | None = None
    editor: str | None = None
    cache: str = "hot"
    tie_below: float = 0.02
    each_present: list[str] = field(default_factory=list)
    never_with: str | None = None  # a device that cannot be present when this one is
    opt_in: bool = False  # only impls that name it in `needs` can run on it
    # For `doctor`: how to get such a device, and functions that try a compiler on one, by its name.
    install: str = ""
    probes: dict[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """The name without a number."""
        return self.name.partition(":")[0]


@dataclass
class Dtype:
    name: str = "float"
    torch: str = "float32"
    aliases: list[str] = field(default_factory=list)


@dataclass
class Job:
    op: Any = None
    shape: Any = None
    dtype: Any = None
    device: Device = field(default_factory=Device)
    timing: Timing = field(default_factory=Timing)
    variant: list[str] | None = None
    impl: list[str] | None = None
    threads: int | None = None
    seed: int = 0
    profile: bool = False
    out: str | None = None
    # The command fills in the rest.
    shape_overrides: dict[str, Any] = field(default_factory=dict)  # the values of each `shape.FIELD`
    swept: list[str] = field(default_factory=list)  # keys that must join `params` to tell rows apart
    repeat: int = 0


SCHEMAS = {"timing": Timing, "device": Device, "dtype": Dtype}


def check_keys(schema: Any, keys: Iterable[str], where: str) -> None:
    valid = [member.name for member in dataclasses.fields(schema)]
    for key in keys:
        if key not in valid:
            raise unknown("key", key, valid, where)


def whole_number(value: Any) -> Any:
    """Turns `1e6` into an int, and leaves any other value as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole_numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: whole_number(value) for name, value in values.items()}


def count(value: Any, what: str, least: int = 0) -> int:
    value = whole_number(value)
    if type(value) is not int or value < least:
        raise UsageError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return value


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
