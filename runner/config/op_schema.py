"""The keys of an op file, at each of its three levels. docs/op-file.md explains them."""

import math
import os
import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictBool, ValidationInfo
from typing_extensions import TypedDict

from runner.config.schema import as_list, check_keys
from runner.core import expressions
from runner.core.case import AUTO

CODE_KEYS = ("call", "setup", "source")  # an impl has one of them
MOST_VALUES = 100_000
_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")


def _function(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and _PATH.fullmatch(value)):
        return value
    raise ValueError(f"expected a function, or its dotted path like my_module.function, not {value!r:.80}")


def _count_or_function(value: Any) -> Any:
    if type(value) in (int, float) and not value >= 0:
        raise ValueError("a count must not be negative")
    return value if type(value) in (int, float) or value == AUTO else _function(value)


def _tolerance(given: Any) -> Any:
    """One number, or one for each output: in a list, or by its name. None stands for the default."""
    each = dict(enumerate(given)) if isinstance(given, list | tuple) else given
    for value in each.values() if isinstance(each, dict) else [each]:
        if value is not None and not (type(value) in (int, float) and 0 <= value < math.inf):
            raise ValueError(f"expected a number, 0 or more, not {value!r:.80}")
    return (
        {str(key): value for key, value in each.items() if value is not None}
        if isinstance(each, dict)
        else each
    )


def _class_name(given: Any) -> Any:
    return f"{given.__module__}.{given.__qualname__}" if isinstance(given, type) else given


def expression(given: Any) -> Any:
    if type(given) not in (str, int, float):
        raise ValueError(f"expected a number or an expression in quotes, not {given!r:.80}")
    expressions.names_in(given)
    return given


def _constraint(given: Any) -> Any:
    return given if callable(given) else str(expression(given))


def _values(given: Any) -> Any:
    """YAML reads `range(1, 9)` and `1,2,4` as texts."""
    if isinstance(given, str) and (bounds := re.fullmatch(r"range\((-?\d+(, *-?\d+){0,2})\)", given)):
        if len(values := range(*map(int, bounds[1].split(",")))) > MOST_VALUES:
            raise ValueError(f"a range may have {MOST_VALUES:,} values, and this has {len(values):,}")
        return list(values)
    if isinstance(given, str) and re.fullmatch(r"\d+(, *\d+)+", given):
        raise ValueError(f"write its values in brackets, as in [{given}]")
    return as_list(given)


def _distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("it has no values")
    return list({repr(value): value for value in values}.values())


def _needs_a_problem(given: Any) -> None:
    raise ValueError("they need a `problem` to be judged against")


def _backward(given: Any) -> Any:
    if not isinstance(given, bool) and given != "only":
        raise ValueError(f"expected true, false or only, not {given!r:.80}")
    return given


def _switch_or_auto(given: Any) -> Any:
    if not isinstance(given, bool) and given != AUTO:
        raise ValueError(f"expected true, false or {AUTO}, not {given!r:.80}")
    return given


def _level(keys: Any) -> Any:
    """A mapping with those keys. A key with no value is left out."""

    def check(config: Any) -> Any:
        if not isinstance(config := {} if config is None else config, dict):
            return config
        for key in (config.keys() - keys.__annotations__.keys()) & OpKeys.__annotations__.keys():
            raise ValueError(f"the key '{key}' belongs further out")
        check_keys(config, keys.__annotations__)
        if (given := [key for key in CODE_KEYS if config.get(key) is not None])[1:]:
            raise ValueError(f"`{given[1]}` stands in place of `{given[0]}`; give one of them")
        return {key: value for key, value in config.items() if value is not None}

    return Annotated[keys, BeforeValidator(check)]


def _options(group: str) -> Any:
    """Names of files of that group. The context is the catalog."""

    def resolve(names: Any, info: ValidationInfo) -> tuple[str, ...]:
        assert info.context
        return tuple(info.context.resolve(group, str(name)) for name in as_list(names))

    return Annotated[tuple[str, ...], PlainValidator(resolve)]


def _two_fields(names: list[str]) -> list[str]:
    if not len(names) == len(set(names)) == 2:
        raise ValueError("it must name two shape fields: one for its rows and one for its columns")
    return names


_Listed = BeforeValidator(as_list)
_Function = Annotated[Any, PlainValidator(_function)]
_Count = Annotated[Any, PlainValidator(_count_or_function)]
_Tolerance = Annotated[Any, PlainValidator(_tolerance)]
_Positions = Annotated[tuple[Annotated[int, Field(ge=0, strict=True)], ...], _Listed]
_Expression = Annotated[Any, PlainValidator(expression)]
_Sides = Annotated[tuple[_Expression, ...], Field(min_length=1, max_length=3), _Listed]
_Devices: Any = _options("device")
_Dtypes: Any = _options("dtype")


class NeedsKeys(TypedDict, total=False):
    devices: _Devices
    dtypes: _Dtypes
    packages: Annotated[tuple[str, ...], _Listed]
    install: str


_Needs: Any = _level(NeedsKeys)


class StepKeys(TypedDict, total=False):
    time_us: Annotated[float, Field(gt=0, lt=math.inf)]
    bound: Literal["host", "kernels"]
    hardware: str
    threads: int


_Step: Any = _level(StepKeys)


class SourceKeys(TypedDict, total=False):
    function: str
    outputs: Annotated[list[Any], _Listed]
    args: Annotated[list[Any], _Listed]
    flags: Annotated[tuple[str, ...], BeforeValidator(lambda it: shlex.split(it) if type(it) is str else it)]
    grid: _Sides
    block: _Sides
    shared: _Expression


class ImplKeys(SourceKeys, total=False):
    call: _Function
    setup: _Function
    source: Annotated[str, BeforeValidator(lambda it: os.fspath(it) if isinstance(it, os.PathLike) else it)]
    kwargs: dict[str, Any]
    params: dict[str, Annotated[list[Any], BeforeValidator(_values), AfterValidator(_distinct)]]
    where: Annotated[tuple[Annotated[Any, PlainValidator(_constraint)], ...], _Listed]
    compile: Annotated[
        dict[str, Any] | None, BeforeValidator(lambda on: {} if on is True else None if on is False else on)
    ]
    reference: _Function
    rtol: _Tolerance
    atol: _Tolerance
    check: _Function
    bytes: _Count
    flops: _Count
    metrics: _Function
    needs: _Needs
    skip: _Function
    default: StrictBool
    yardstick: StrictBool
    inplace: _Positions
    scratch: _Positions
    autocast: Literal["half", "bfloat16"]
    probes: StrictBool
    random: StrictBool
    formats: Annotated[tuple[Annotated[str, BeforeValidator(_class_name)], ...], _Listed]
    description: str


_Impl: Any = Annotated[
    _level(ImplKeys), BeforeValidator(lambda impl: impl if isinstance(impl, dict | None) else {"call": impl})
]


class VariantKeys(ImplKeys, total=False):
    inputs: Annotated[Any, PlainValidator(lambda given: given if type(given) is list else _function(given))]
    impls: dict[str, _Impl]
    backward: Annotated[Any, PlainValidator(_backward)]
    fixed: _Positions
    float64: Annotated[Any, PlainValidator(_switch_or_auto)]
    baseline: str


_Variant: Any = _level(VariantKeys)


class OpKeys(VariantKeys, total=False):
    name: str
    dtypes: _Dtypes
    fields: dict[str, Any]
    variants: dict[str, _Variant]
    problem: str
    candidates: Annotated[Any, PlainValidator(_needs_a_problem)]
    shapes: dict[str, Any]
    step: _Step
    switches: dict[str, Any]
    matrix: Annotated[list[str], AfterValidator(_two_fields)]


OP = _level(OpKeys)
