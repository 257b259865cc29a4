"""Looks up the winners of `python -m runner tune`, for your kernels and for the library's own.

`python -m ops.tuned FILE` puts a run's winners into the file that comes with the library.
"""

import ast
import functools
import itertools
import json
import math
import numbers
import os
import platform
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch

Entry = dict[str, Any]
File = str | os.PathLike[str]

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("tuned.json")
VARIABLE = "OPSWEEP_TUNED"  # names a user's own files for the library's kernels
MOST_SHAPES = 4096
LEAST_SHIPPED_GAIN = 1.02
_FUNCTIONS = {"cdiv": lambda a, b: -(-a // b), "min": min, "max": max, "abs": abs}
_GENERATION = {"cpu family": "family", "model": "model", "CPU implementer": "implementer", "CPU part": "part"}


class Tuned:
    """The entries of a `tuned.json`. `nearest(device, dtype, **shape)` gives one, or None."""

    def __init__(
        self,
        file: File,
        op: str | None = None,
        impl: str | None = None,
        variant: str | None = None,
        exact: Collection[str] = (),
        within: float = math.inf,
    ) -> None:
        """An entry must have the very values of the `exact` fields, and others `within` that factor."""
        if not within >= 1:
            raise ValueError(f"within is a factor, so it must be 1 or more, not {within}")
        entries = read(file)
        for key, wanted in (("op", op), ("impl", impl), ("variant", variant)):
            names = sorted({entry.get(key, "") for entry in entries})
            if names[1:] if wanted is None else wanted not in names:
                raise ValueError(f"{file}: `{key}` must name one of {', '.join(names)}, not {wanted!r}")
            entries = [entry for entry in entries if wanted in (None, entry.get(key))]
        self.entries, exact = entries, (exact,) if isinstance(exact, str) else tuple(exact)
        _require_fields(entries, exact)
        self.nearest = functools.lru_cache(MOST_SHAPES)(functools.partial(_nearest, entries, exact, within))


def for_library(
    op: str,
    variants: Collection[str],
    device: torch.device,
    dtype: torch.dtype,
    exact: dict[str, Any],
    near: dict[str, Any],
    within: float,
) -> dict[str, Any]:
    """The params of a family's impl `tunable`, from the user's files or else the library's, if any."""
    for file in filter(None, (*os.environ.get(VARIABLE, "").split(os.pathsep), SHIPPED)):
        ours = (one for one in _read_once(file) if (one["op"], one["impl"]) == (op, "tunable"))
        entries = [
            one for one in ours if one["variant"] in variants and one["device"].startswith(device.type)
        ]
        if entries and (entry := _nearest(entries, exact, within, device, dtype, **exact, **near)):
            return dict(entry["params"])
    return {}


def read(file: File) -> list[Entry]:
    """A run's folder stands for its file."""
    file = Path(file, SHIPPED.name) if Path(file).is_dir() else file
    try:
        content = json.loads(Path(file).read_bytes())
        version, entries = content["format_version"], content["entries"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{file} is no tuned.json") from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{file} has format {version}, and this opsweep reads up to {FORMAT_VERSION}")
    return list(entries)


def hardware(device: torch.device) -> str:
    """As a row names it, but without a CPU's number of cores."""
    if device.type != "cpu":
        return str(torch.cuda.get_device_name(device))
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    found = {
        field: "/".join(sorted(set(re.findall(rf"(?m)^{field}\s*: (.+)", info))))
        for field in (*_GENERATION, "model name")
    }
    generation = " ".join(f"{word} {found[field]}" for field, word in _GENERATION.items() if found[field])
    return (found["model name"] or platform.processor() or platform.machine()) + f" ({generation})" * bool(
        generation
    )


def ship(file: File) -> None:
    """Replaces the library's entries for the ops and the hardware that `file` has.

    A winner that hardly beats the built-in rule's tile is left out, since it may lose at a shape nearby.
    """
    found = read(file)
    replaced = {(one["op"], _model(one)) for one in found}
    new = [one for one in found if (one["gain_over_default"] or math.inf) >= LEAST_SHIPPED_GAIN]
    kept = [one for one in read(SHIPPED) if (one["op"], _model(one)) not in replaced]
    lines = ",\n".join(map(json.dumps, kept + new))
    SHIPPED.write_text(
        f'{{"format_version": {FORMAT_VERSION}, "entries": [\n{lines}\n]}}\n', encoding="utf-8"
    )


@functools.cache
def _read_once(file: File) -> list[Entry]:
    try:
        return read(file)
    except (OSError, ValueError) as error:
        error.add_note(f"The library reads the files that {VARIABLE} names.")
        raise


def _nearest(
    entries: list[Entry],
    exact: Collection[str],
    within: float,
    device: torch.device | str,
    dtype: torch.dtype,
    /,
    **shape: Any,
) -> Entry | None:
    """By the sum of the log ratios of the fields that are given, and then by the number of threads."""
    _require_fields(entries, shape)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be one of torch's, such as torch.float16, not {dtype!r}")
    if not any(entry["device"].startswith(torch.device(device).type) for entry in entries):
        return None
    here, threads, ranked = hardware(torch.device(device)), torch.get_num_threads(), []
    for place, entry in enumerate(entries):
        if _model(entry) == here and getattr(torch, entry["dtype"], None) is dtype:
            gaps = [
                (name, gap) for name, value in shape.items() for gap in _gaps(value, entry["shape"].get(name))
            ]
            if all(
                gap < math.inf and gap <= (0 if name in exact else math.log(within) + 1e-9)
                for name, gap in gaps
            ):
                other_threads = abs(entry.get("settings", {}).get("threads", threads) - threads)
                ranked.append((sum(gap for _, gap in gaps), other_threads, place))
    return next((entries[place] for *_, place in sorted(ranked) if _is_allowed(entries[place], shape)), None)


def _require_fields(entries: list[Entry], names: Iterable[str]) -> None:
    known = {name for entry in entries for name in entry["shape"]}
    for name in set(names) - known if entries else ():
        raise ValueError(f"no entry has the shape field '{name}'; they have {', '.join(sorted(known))}")


def _gaps(given: Any, stored: Any) -> Iterable[float]:
    """One number stands for a list of it. What is no size must be equal."""
    lists = [one for one in (given, stored) if isinstance(one, list | tuple)]
    if lists and len(set(map(len, lists))) == 1:
        sides = (one if isinstance(one, list | tuple) else [one] * len(lists[0]) for one in (given, stored))
        return itertools.chain(*map(_gaps, *sides))
    if given == stored or not all(map(_is_size, (given, stored))):
        return [0 if given == stored else math.inf]
    return [abs(math.log((given or 0.5) / (stored or 0.5)))]


def _is_size(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0


def _is_allowed(entry: Entry, shape: dict[str, Any]) -> bool:
    """A winner for one shape may break a constraint at another, and so be wrong there."""
    import simpleeval

    # The file does not say whether a param was a list or a tuple, so here the two are one.
    names = {name: _as_tuples(one) for name, one in (entry["shape"] | shape | entry["params"]).items()}
    evaluator = simpleeval.EvalWithCompoundTypes(functions=dict(_FUNCTIONS), names=names)
    evaluator.nodes[ast.List] = evaluator.nodes[ast.Tuple]
    try:
        return all(map(evaluator.eval, entry.get("where", ())))
    except ZeroDivisionError:
        return False


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _model(entry: Entry) -> str:
    return re.sub(r", \d+ cores$", "", entry["hardware"])


if __name__ == "__main__":
    ship(*sys.argv[1:])
