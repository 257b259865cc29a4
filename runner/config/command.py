"""Turns overrides as people type them, and named sweeps, into overrides that Hydra takes."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from runner.config import params, sweeps
from runner.config.catalog import GROUPS, Catalog
from runner.config.schema import count, whole_number
from runner.config.shapes import MOST_CASES
from runner.core.case import Timing
from runner.core.errors import UsageError, unknown

MOST_JOBS = 10_000
MOST_SHOWN = 100
_KEYS = (
    *GROUPS, "variant", "impl", "threads", "seed", "repeats", "out", "only_on", "profile", "dump_code",
    "manual_code", "budget",
)  # fmt: skip
_TIMING_KEYS = [f"timing.{name}" for name in Timing.__annotations__]
# Rows already differ by these, so sweeping them needs no further entry in `params`.
_IN_THE_ROW = ("op", "shape", "dtype", "device", "threads", "timing.cache", "timing.cuda_graph")


@dataclass(frozen=True)
class SweepPart:
    """One Hydra multirun."""

    axes: dict[str, list[str]]  # for each key, the values to sweep, as Hydra spells them
    # The values of each `shape.FIELD`. They go round Hydra, which takes a millisecond to read each.
    shape_overrides: dict[str, list[Any]]

    def jobs(self) -> Iterator[tuple[str, ...]]:
        """Each job's overrides, one for each axis."""
        choices = ([f"{key}={value}" for value in values] or [key] for key, values in self.axes.items())
        return itertools.product(*choices)

    def shown_shape_overrides(self) -> list[str]:
        """For `--cfg`, with the middle of a long list left out."""
        return [
            f"++shape_overrides.{name}={_spell([*its[:3], '...', its[-1]] if its[MOST_SHOWN:] else its)}"
            for name, its in self.shape_overrides.items()
        ]


@dataclass(frozen=True)
class Command:
    parts: list[SweepPart]
    repeats: int
    out: str | None
    dump_code: bool
    manual_code: str | None
    checks_names: bool = True  # whether a variant, an impl or a shape field that no op has is a mistake


def parse(typed: list[str], catalog: Catalog, is_tuning: bool = False) -> Command:
    """What is typed wins over what a named sweep says."""
    given = _by_key(_rejoin(typed))
    written: list[tuple[str, dict[str, str]]] = [("", given)]
    if "sweep" in given:
        named = sweeps.parts(given.pop("sweep").split(","), catalog)
        if given.get("hydra/launcher") == "basic":  # it has none of another launcher's keys
            named = [
                (file, {key: values for key, values in part.items() if "hydra.launcher." not in key})
                for file, part in named
            ]
        written = [(f"{file}: ", _as_typed(part) | given) for file, part in named]

    parts, repeats, out, code = [], 1, None, set()
    for source, part in written:
        try:
            out = part.pop("out", out)
            if is_tuning:
                part.setdefault("budget", str(params.DEFAULT_TRIES))
            elif "budget" in part:
                raise UsageError("budget is for a search: python -m runner tune op=NAME budget=100")
            if "repeats" in part:
                values = _values(_override("repeats", part.pop("repeats")))
                repeats = max(repeats, count(values if values[1:] else values[0], "repeats", least=1))
            code.add(_code_options(part.pop("dump_code", "false"), part.pop("manual_code", "null")))
            if _keep_to_devices(part, catalog):
                parts.append(_part(part, catalog))
        except UsageError as error:
            ours = source and not any(text in str(error) for text in (*given, *given.values()))
            raise UsageError(f"{source}{error}") if ours else error from None
    if not parts:
        raise UsageError("only_on leaves nothing to measure: no part of the sweep is for such a device")
    if is_tuning and repeats > 1:
        raise UsageError("tune takes no repeats, since the best configs already meet in paired rounds")
    if len(code) > 1:  # a worker loads each kernel once
        raise UsageError("dump_code and manual_code hold for a whole run, so its parts must agree on them")
    return Command(parts, repeats, out or None, *code.pop())


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _code_options(dump: str, manual: str) -> tuple[bool, str | None]:
    if not manual:
        raise UsageError("manual_code= names no folder")
    return _switch("dump_code", dump), None if manual in ("null", "None") else manual


def _switch(key: str, text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise UsageError(f"{key} must be true or false, not '{text}'")
    return text.lower() == "true"


def _rejoin(typed: list[str]) -> list[str]:
    """Mends `dtype=half, float`, which the shell splits at the space."""
    joined: list[str] = []
    for word in typed:
        if joined and "=" not in word and (joined[-1].endswith(",") or word.startswith(",")):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _by_key(words: list[str]) -> dict[str, str]:
    given = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and not key.startswith("~"):
            raise UsageError(f"'{word}' is not KEY=VALUE; `python -m runner --help` shows the usage")
        # The last one wins, as in Hydra. Only an op's own keys, and Hydra's, need a + to be added.
        given[key if re.match(r"\+*(op\.|hydra)", key) else key.lstrip("+")] = value
    return given


def _as_typed(part: sweeps.Part) -> dict[str, str]:
    return {
        key: ",".join(v if isinstance(v, str) and not key.startswith("hydra.") else _spell(v) for v in values)
        for key, values in part.items()
    }


def _keep_to_devices(part: dict[str, str], catalog: Catalog) -> bool:
    """Applies `only_on`, and says whether any of the part's devices is left."""
    if "only_on" not in part:
        return True
    wanted = _options("device", part.pop("only_on"), catalog)
    if any(_kinds(name, catalog) != {name.partition(":")[0]} for name in wanted):
        raise UsageError("only_on takes devices, such as cpu or cuda, and not `auto`")
    own = _options("device", part.get("device", "auto"), catalog)
    part["device"] = ",".join(
        its if ":" in its and ":" not in name else name  # `cuda` leaves a part on its `cuda:1`
        for name in wanted
        for its in own
        if _kinds(name, catalog) & _kinds(its, catalog)
    )
    return bool(part["device"])


def _kinds(device: str, catalog: Catalog) -> set[str]:
    kind = device.partition(":")[0]
    return set(catalog.read("device", kind).get("each_present") or [kind])


def _part(given: dict[str, str], catalog: Catalog) -> SweepPart:
    axes: dict[str, list[str]] = {}
    shape_overrides = {}
    ops = _options("op", given.pop("op"), catalog) if "op" in given else []
    if ops:
        axes["op"] = [quoted(op) for op in ops]
    for key, text in given.items():
        if key.startswith("~"):
            axes[f"{key}={text}" if text else key] = []
        elif key == "shape":
            axes[key] = [quoted("${op}/" + name) for name in _shapes(text, ops, catalog)]
        elif key in GROUPS and key != "sweep":
            axes[key] = [quoted(name) for name in _options(key, text, catalog)]
        elif key in ("variant", "impl"):
            axes[key] = [_spell(_names(key, text))]
        elif key.startswith("shape."):
            field = re.sub(r"^shape\.(grid\.)?", "", key)
            values = _values(_override(key, text))
            listed = key.startswith("shape.grid.") and isinstance(values[0], list) and len(values) == 1
            shape_overrides[field] = _plain(values[0] if listed else values)
            if "${" in text:  # Hydra resolves it
                axes[f"++shape_overrides.{field}"] = [_spell(shape_overrides.pop(field))]
        elif key in ("threads", "seed"):
            least = int(key == "threads")
            axes[key] = [str(count(value, key, least)) for value in _values(_override(key, text))]
        elif key == "budget":
            params.budget(text)
            axes[key] = [quoted(text)]
        elif key == "profile":
            axes[key] = [str(_switch(key, text))]
        elif key in _TIMING_KEYS:
            axes[key] = [_spell(whole_number(value)) for value in _values(_override(key, text))]
        elif key.lstrip("+") in ("hydra.launcher", "hydra.sweeper") and not text.startswith("{"):
            raise UsageError(f"{key}={text} needs a slash: {key.replace('.', '/')}={text}")
        elif key == "hydra/launcher" and text in ("null", "None"):
            raise UsageError(f"{key}={text} names no launcher; {key}=basic measures on this machine")
        elif key.lstrip("+").startswith(("op.", "hydra.", "hydra/")) and "sweeper.params" not in key:
            key = f"++{key}" if key.startswith("hydra.launcher.additional_parameters.") else key
            axes[key] = [_spell(value) for value in _values(_override(key, text))]
        else:
            raise unknown("key", key, _TIMING_KEYS if key.startswith("timing.") else _KEYS)

    jobs = math.prod(len(values) or 1 for values in axes.values())
    if jobs > MOST_JOBS:
        raise UsageError(f"this sweep has {jobs:,} jobs, and the limit is {MOST_JOBS:,}")
    if swept := [
        key.lstrip("+") for key, values in axes.items() if len(values) > 1 and key not in _IN_THE_ROW
    ]:
        axes["swept"] = [_spell(swept)]
    return SweepPart(axes, shape_overrides)


def _options(group: str, text: str, catalog: Catalog) -> list[str]:
    names = []
    for typed in _names(group, text, list(catalog.options(group))):
        name, colon, index = typed.partition(":") if group == "device" else (typed, "", "")
        if colon and (not index.isdecimal() or "backend" not in catalog.read(group, name)):
            raise UsageError(f"device={typed}: write a device and its number, as in cuda:0")
        names.append(catalog.resolve(group, name) + (f":{int(index)}" if colon else ""))
    return list(dict.fromkeys(names))


def _shapes(text: str, ops: list[str], catalog: Catalog) -> list[str]:
    if text.replace(" ", "") == "glob(*)":
        return ["all"]
    groups = [catalog.options(f"shape/{op}") for op in ops]
    common = [name for name in groups[0] if all(name in group for group in groups)] if ops else []
    names = [re.sub(r"\.ya?ml$", "", name) for name in _names("shape", text, common)]
    for (op, group), name in itertools.product(zip(ops, groups, strict=True), names):
        if name not in (valid := [*(group or ["default"]), "all"]):
            raise unknown("shape", name, valid, f"op {op}")
    return names


def _names(key: str, text: str, options: list[str] | None = None) -> list[str]:
    if text.startswith("glob(") and options is not None:
        pattern = _override(key, text).value()
        assert isinstance(pattern, Glob)
        names = pattern.filter(options)
    else:
        names = [name.strip(" '\"") for name in text.strip("[]").split(",")]
    if not (names := [name for name in dict.fromkeys(names) if name]):
        raise UsageError(f"{key}={text} names nothing")
    return names


def _override(key: str, text: str) -> Override:
    if re.fullmatch(r"\d{1,3}(,0\d\d)(,\d{3})*|\d{1,3}(,\d{3})*,0\d\d(,\d{3})*", text):
        raise UsageError(
            f"{key}={text}: commas separate values; write one number as {text.replace(',', '_')}"
        )
    try:
        return OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException as error:
        raise UsageError(f"cannot read {key}={text}: {str(error).splitlines()[0]}") from None


def _values(override: Override) -> list[Any]:
    if not override.is_sweep_override():
        return [override.value()]
    if not (override.is_choice_sweep() or override.is_range_sweep()) or isinstance(override.value(), Glob):
        raise UsageError(f"{override.input_line}: give the values as a list with commas, or as range(...)")
    values = list(itertools.islice(override.sweep_iterator(), MOST_CASES + 1))
    if not 0 < len(values) <= MOST_CASES:
        raise UsageError(f"{override.input_line} must have from 1 to {MOST_CASES:,} values")
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return value.text if isinstance(value, QuotedString) else None if value == "None" else value


def _spell(value: Any) -> str:
    if isinstance(value, QuotedString):
        return value.with_quotes()
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spell(inner)}" for key, inner in value.items()) + "}"
    if value is None or value == "None":
        return "null"
    return quoted(value) if isinstance(value, str) else str(value)
