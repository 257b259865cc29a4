"""What capturing finds of one step of a model. Times are in microseconds, and are totals over the step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

# Within a captured folder: the tensors that were asked for, and the objects that cannot be imported.
DATA, PICKLED = "data", "pickled"
MODULE_FIELD = "module"
# In an op with a `step`, these fields say what a case is to the step, and are no part of its shape.
COUNT, PROFILED = "count", "profiled_us"
# On the CPU, a call this short is mostly torch's dispatch.
SHORT_CALL_US = 20
# The share of a step that kernels take, below which it is bound by the host.
BUSY_CPU, BUSY_GPU = 0.5, 0.75


@dataclass
class StepCase:
    """The calls of an operator that have like arguments."""

    fields: dict[str, Any]  # as a shape file holds them
    count: int = 0
    us: float = 0.0
    bytes: float = 0.0  # of one call
    flops: float = 0.0


@dataclass(frozen=True)
class Callee:
    """An operator or a class of modules, with all that the cases of one op file share."""

    title: str
    dtype: str = "float32"
    function: str = ""  # its dotted path, if importing torch is enough
    code: str = ""  # or else a Python file whose `call` or `setup` it is
    folders: tuple[str, ...] = ()  # from which that file imports
    positional: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()
    is_module: bool = False
    backward: bool = False
    autocast: str = ""  # the dtype, for a module that ran under it
    reason: str = ""  # why it cannot be replayed


@dataclass
class StepOperator:
    callee: Callee
    cases: list[StepCase]
    given: set[str] = field(
        default_factory=set
    )  # the arguments that some call did not leave to their defaults
    written: set[str] = field(default_factory=set)  # those that it changes
    scratch: set[int] = field(default_factory=set)
    op: str = ""  # the name of its op file, once it has one
    alternatives: dict[str, Any] = field(
        default_factory=dict
    )  # the keys with which the library offers its own

    @property
    def us(self) -> float:
        return sum(case.us for case in self.cases)

    @property
    def count(self) -> int:
        return sum(case.count for case in self.cases)


@dataclass
class Step:
    operators: list[StepOperator]
    time_us: float  # with nothing watching it
    views_us: float  # in operators that run no kernel
    calls: int  # how often the step was called
    device: str
    threads: int
    switches: dict[str, Any]
    notes: list[str]
    is_compiled: bool = False  # in part, when it is not being captured
    hardware: str = ""
    ceilings: dict[str, float] = field(default_factory=dict)

    @property
    def operator_us(self) -> float:
        return sum(one.us for one in self.operators)

    @property
    def whole_us(self) -> float:
        """What shares are taken of. Under the profiler, operators may add up to more than the step."""
        return max(self.time_us, self.operator_us + self.views_us)

    @property
    def captured_share(self) -> float:
        """Of the operators' time."""
        return sum(one.us for one in self.operators if one.op) / self.operator_us

    @property
    def busy_share(self) -> float:
        """The share of the step in which a kernel does real work."""
        least = SHORT_CALL_US if self.device == "cpu" else 0
        cases = (case for one in self.operators for case in one.cases)
        return sum(case.us for case in cases if case.us >= least * case.count) / self.whole_us

    @property
    def is_host_bound(self) -> bool:
        return self.busy_share < (BUSY_CPU if self.device == "cpu" else BUSY_GPU)

    def least_us(self, operator: StepOperator) -> float | None:
        """Its time on the roofline, with no case counted as slower than it is."""
        if not self.ceilings or not all(case.bytes for case in operator.cases):
            return None
        rate = self.ceilings.get(f"{operator.callee.dtype}_tflop_per_s", float("inf"))

        def least(case: StepCase) -> float:
            bounds = case.bytes / self.ceilings["copy_gb_per_s"] / 1e3, case.flops / rate / 1e6
            return min(case.us, case.count * max(*bounds, self.ceilings["floor_us"]))

        return sum(map(least, operator.cases))


@dataclass(frozen=True)
class Replayed:
    """What one call of a case that was written shows."""

    reason: str  # why it cannot be replayed, if so
    changed: Sequence[int] = ()  # the positions of arguments
    scratch: Sequence[int] = ()  # the positions of outputs that it leaves partly unwritten
    offered: Sequence[str] = ()  # the library's impls that can take it
