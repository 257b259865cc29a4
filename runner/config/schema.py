"""The structure of a job, and how a config is checked against a structure."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.core.case import DeviceSpec, Dtype, Timing
from runner.core.errors import UsageError, unknown

Config = dict[str, Any]

SCHEMAS = {"timing": Timing, "device": DeviceSpec, "dtype": Dtype}


@dataclass
class Job:
    """Hydra fills this from the groups and the overrides."""

    op: Any = None
    shape: Any = None
    dtype: Any = None
    device: DeviceSpec = field(default_factory=DeviceSpec)
    timing: Timing = field(default_factory=Timing)
    variant: list[str] | None = None
    impl: list[str] | None = None
    threads: int | None = None
    seed: int = 0
    profile: bool = False
    out: str | None = None
    budget: str | None = None  # of `tune`
    # The command fills in the rest.
    shape_overrides: dict[str, Any] = field(default_factory=dict)  # the values of each `shape.FIELD`
    swept: list[str] = field(default_factory=list)  # keys that must join `params` to tell rows apart
    repeat: int = 0


def validated(schema: Any, config: Any, where: str = "", context: Any = None) -> Any:
    """`config` as `schema` has it. Its first mistake is a `UsageError` that begins with the key's path."""
    import pydantic  # `list` and a misspelt name do without it

    try:
        return _adapter(schema).validate_python(config, context=context)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        path = where + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in error["loc"])
        wanted = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}"
        cause = error.get("ctx", {}).get("error")
        path = path.removeprefix(".")
        raise UsageError(f"{path}{': ' * bool(path)}{cause}" if cause else f"{path} {wanted}") from None


@functools.cache
def _adapter(schema: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(schema)


def check_keys(keys: Iterable[str], valid: Collection[str], where: str = "") -> None:
    for key in keys:
        if key not in valid:
            raise unknown("key", key, valid, where)


def whole_number(value: Any) -> Any:
    """Turns `1e6` into an int, and leaves any other value as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def count(value: Any, what: str, least: int = 0) -> int:
    value = whole_number(value)
    if type(value) is not int or value < least:
        raise UsageError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return value


def seconds(typed: str) -> float | None:
    """Of a time such as 90s, 2m or 1.5h."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)", typed)
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600}[found[2][0]] if found else None


def as_list(value: Any) -> list[Any]:
    is_several = isinstance(value, list | tuple | range | set | Iterator) or getattr(value, "ndim", 0) == 1
    return list(value.tolist() if hasattr(value, "tolist") else value) if is_several else [value]
