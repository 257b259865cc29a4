"""A case as the planner describes it, and as the worker receives it."""

from dataclasses import dataclass, field
from typing import Any

from runner.config.schema import Device, Dtype, Timing


@dataclass(frozen=True)
class Call:
    path: str
    kwargs: dict[str, Any]
    params: dict[str, Any] = field(default_factory=dict)
    setup: bool = False  # `path` names a function that returns what is to be called
    compile: dict[str, Any] | None = None  # torch.compile's options
    in_float64: bool = False  # a baseline that stands in for a missing reference


@dataclass(frozen=True)
class Needs:
    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    install: str = ""


@dataclass(frozen=True)
class Impl:
    """One impl with one value for each of its `params`: a row of each case."""

    name: str
    call: Call
    reference: Call
    needs: Needs
    inplace: tuple[int, ...]
    rtol: float | None
    atol: float | None
    check: str | None
    bytes: str | float | None
    flops: str | float | None
    metrics: str | None
    skip: str | None
    yardstick: bool = False

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.call.params.items())])

    @property
    def paths(self) -> list[str]:
        named = (
            self.call.path,
            self.reference.path,
            self.check,
            self.bytes,
            self.flops,
            self.metrics,
            self.skip,
        )
        return [path for path in named if isinstance(path, str)]


@dataclass(frozen=True)
class CaseSpec:
    op: str
    file: str
    variant: str
    shape: dict[str, Any]
    dtype: Dtype
    device: Device
    inputs: Any  # a dotted path, or the list from the op's file
    backward: bool
    baseline: str
    impls: tuple[Impl, ...]
    timing: Timing
    seed: int
    repeat: int
    settings: dict[str, Any]  # threads, cache mode and whatever else tells this case's rows from another's
    matrix: tuple[str, ...] = ()
    profile: bool = False

    @property
    def label(self) -> str:
        fields = (f"{name}={value}" for name, value in self.shape.items())
        return " ".join([self.op, self.variant, self.dtype.name, *fields])
