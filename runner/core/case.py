"""A case: some impls, their inputs, and how to check and time them. Every way into the runner makes these."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Gt, Interval

Function = str | Callable[..., Any]  # a dotted path is one way to name a callable
PerOutput = float | dict[str, float] | None  # one for all outputs, or one for each by its name
Amount = Annotated[float, Interval(ge=0, lt=math.inf)]

PROBLEM_BASELINE = "reference"  # the name of a problem file's own code among its impls


@dataclass
class Timing:
    """How long to measure. Times are for each impl; docs/measuring.md explains them."""

    name: str = "default"
    rounds: Annotated[int, Gt(0)] = 60
    sample_s: Amount = 0.001
    warmup_s: Amount = 0.02
    precision: Amount = 0.02
    min_time_s: Amount = 0.1
    max_time_s: Amount = 0.25
    budget_s: Amount = 3.0
    timeout_s: Annotated[Amount, Gt(0)] = 60.0
    compile_s: Amount = 900.0
    checked_calls: Annotated[int, Interval(ge=0)] = 90
    clock: str | None = None
    cache: str | None = None
    cuda_graph: bool = False
    iters: Annotated[int | None, Gt(0)] = None
    warmup: Annotated[int | None, Interval(ge=0)] = None


@dataclass
class DeviceSpec:
    """A file of conf/device/. docs/architecture.md explains its keys."""

    name: str = "auto"
    aliases: list[str] = field(default_factory=list)
    backend: str | None = None
    timer: str | None = None
    editor: str | None = None
    cache: str = "hot"
    tie_below: float = 0.02
    each_present: list[str] = field(default_factory=list)
    never_with: str | None = None
    opt_in: bool = False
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


@dataclass(frozen=True)
class Call:
    function: Function
    kwargs: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    setup: bool = False  # `function` returns what is to be called
    compile: dict[str, Any] | None = None  # torch.compile's options
    is_baseline: bool = False  # that stands in for a missing reference
    in_float64: bool = False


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
    reference: Call  # impls that share a reference share this object, and it is run once for them all
    needs: Needs = Needs()
    inplace: tuple[int, ...] = ()
    rtol: PerOutput = None
    atol: PerOutput = None
    check: Function | None = None
    bytes: Function | float | None = None
    flops: Function | float | None = None
    metrics: Function | None = None
    skip: Function | None = None
    yardstick: bool = False
    probes: bool = True
    random: bool = False  # it draws from a generator of its own
    formats: tuple[str, ...] = ()  # the subclasses of tensors that it may return as they are

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.call.params.items())])

    @property
    def paths(self) -> list[str]:
        calls = self.call.function, self.reference.function
        named = (*calls, self.check, self.bytes, self.flops, self.metrics, self.skip)
        return [path for path in named if isinstance(path, str)]


@dataclass(frozen=True)
class Case:
    op: str
    file: str  # what described it, for messages
    variant: str
    shape: dict[str, Any]
    dtype: Dtype
    device: DeviceSpec
    inputs: Function | list[Any]
    backward: bool | Literal["only"]
    baseline: str
    impls: tuple[Impl, ...]
    timing: Timing
    seed: int
    repeat: int
    settings: dict[str, Any]  # threads, cache mode and whatever else tells this case's rows from another's
    matrix: tuple[str, ...] = ()
    profile: bool = False
    fixed: tuple[int, ...] = ()  # the positions of the arguments that probes leave alone
    problem: str | None = None
    yields_to: tuple[str, ...] = ()  # it is left out where one of these devices is present
    secrets: tuple[str, ...] = ()  # texts from the environment, which nothing stored may depend on
    switches: dict[str, Any] = field(default_factory=dict)  # torch's, where a Python caller has set them

    @property
    def label(self) -> str:
        fields = (f"{name}={value}" for name, value in self.shape.items())
        return " ".join([self.op, self.variant, self.dtype.name, *fields])

    def runs_on(self, present: Collection[str]) -> bool:
        return self.device.name in present and not any(name in present for name in self.yields_to)


def name_of(function: Function) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
