"""A case: some impls, their inputs, and how to check and time them. Every way into the runner makes these."""

import dataclasses
import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Gt, Interval

from runner.core.expressions import Expression
from runner.core.space import Config, Space

Function = str | Callable[..., Any]  # a dotted path is one way to name a callable
PerOutput = float | dict[str, float] | None  # one for all outputs, or one for each by its name
Amount = Annotated[float, Interval(ge=0, lt=math.inf)]

# The scalars that a source's function may be given, with their codes in `struct`.
SCALARS = {
    "int8": "b", "int16": "h", "int32": "i", "int64": "q", "uint8": "B", "uint16": "H", "uint32": "I",
    "uint64": "Q", "float32": "f", "float64": "d", "bool": "?",
}  # fmt: skip
AUTO = "auto"  # as `bytes`, `flops` or `float64`: the runner finds out
OF_A_SOURCE = ".cu.ptx"  # ends the name of the PTX that `dump_code` writes for a source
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
class Budget:
    """Of one search. It is in one of the two."""

    tries: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Source:
    """A function in a C, C++ or CUDA C file. docs/sources.md explains the keys."""

    path: str
    function: str
    outputs: list[dict[str, Any]]
    args: list[str | tuple[str, Expression]] | None  # `in0`, `out0`, or a scalar's type and value
    flags: tuple[str, ...] = ()
    grid: tuple[Expression, ...] = ()
    block: tuple[Expression, ...] = ()
    shared: Expression = 0

    @property
    def is_cuda(self) -> bool:
        return self.path.lower().endswith(".cu")

    @property
    def expressions(self) -> list[Expression]:
        sizes = [n for entry in self.outputs for key in ("size", "strides") for n in entry.get(key, ())]
        scalars = [arg[1] for arg in self.args or () if isinstance(arg, tuple)]
        return [*sizes, *scalars, *self.grid, *self.block, self.shared]


@dataclass(frozen=True)
class Call:
    function: Function
    kwargs: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    setup: bool = False  # `function` returns what is to be called
    compile: dict[str, Any] | None = None  # torch.compile's options
    is_baseline: bool = False  # that stands in for a missing reference
    in_float64: bool = False
    may_fall_back: bool = False  # to its own dtype, where float64 does not work
    source: Source | None = None  # `function` then builds it
    keywords: tuple[str, ...] = ()  # the names by which it takes the last arguments
    scratch: tuple[int, ...] = ()  # the positions of outputs that are no part of its result
    autocast: str | None = None  # torch's name of the dtype

    @property
    def origin(self) -> str:
        """What is called, for people to read."""
        if self.source:
            return f"{self.source.function} in {os.path.basename(self.source.path)}"
        module = getattr(self.function, "__module__", None)
        return f"{module}.{name_of(self.function)}" if module else name_of(self.function)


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
    space: Space = field(default_factory=Space)  # of which `call.params` is one config
    is_tuned: bool = False  # it stands for the whole space, which is to be searched

    def at(self, config: Config) -> "Impl":
        return dataclasses.replace(self, call=dataclasses.replace(self.call, params=config), is_tuned=False)

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.call.params.items())])

    @property
    def paths(self) -> list[str]:
        calls = self.call.function, self.reference.function
        named = (*calls, self.check, self.bytes, self.flops, self.metrics, self.skip)
        return [path for path in named if isinstance(path, str) and path != AUTO]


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
    switches: dict[str, Any] = field(default_factory=dict)  # torch's: a Python caller's, or the op's
    budget: Budget | None = None  # for each impl that is tuned
    step: dict[str, Any] = field(default_factory=dict)  # the model's step that it is part of, with its count

    @property
    def label(self) -> str:
        fields = (f"{name}={value}" for name, value in self.shape.items())
        return " ".join([self.op, self.variant, self.dtype.name, *fields])

    def without_probes(self) -> "Case":
        return dataclasses.replace(
            self, impls=tuple(dataclasses.replace(one, probes=False) for one in self.impls)
        )

    def runs_on(self, present: Collection[str]) -> bool:
        return self.device.name in present and not any(name in present for name in self.yields_to)


def name_of(function: Function) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
