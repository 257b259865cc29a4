"""Checks an op's `inputs` list, and finds the shape fields that an op refers to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.config.catalog import Catalog
from runner.config.schema import as_list, count, whole_number
from runner.core.errors import UsageError, unknown

_ORDERED = ("ascending", "distinct")  # for integers
DISTRIBUTIONS = ("normal", "uniform", "lognormal", "zeros", "ones", *_ORDERED)
_EXACT_DTYPES = ("int64", "int32", "int16", "int8", "uint8", "bool")
_FLOAT8_DTYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_ALIASES = {"long": "int64", "int": "int32", "short": "int16"} | dict.fromkeys(
    ("fp8", "e4m3"), "float8_e4m3fn"
)
_ALIASES["e5m2"] = "float8_e5m2"
_OF_ANY_TENSOR = ("size", "strides", "dtype", "device", "requires_grad", "fixed")
_KEYS = {
    "file": ("file", "key", *_OF_ANY_TENSOR),
    "size": (*_OF_ANY_TENSOR, "distribution", "mean", "std", "range", "masked"),
    "value": ("value",),
    "field": ("field",),
    "argument": ("argument", "keyword"),
}


def parse(entry: Any, where: str, op_file: Path, catalog: Catalog) -> Any:
    """Returns `entry` with dtypes as torch names them, counts as ints, and files as absolute paths."""
    if isinstance(entry, list):
        return [parse(inner, f"{where}[{i}]", op_file, catalog) for i, inner in enumerate(entry)]
    if not isinstance(entry, dict):
        raise UsageError(f"{where}: write a tensor as {{size: [...]}}, and a scalar as {{value: {entry}}}")
    kind = next((kind for kind in _KEYS if kind in entry), None)
    for key in entry:
        if not any(key in keys for keys in _KEYS.values()):
            raise unknown("key", key, dict.fromkeys(key for keys in _KEYS.values() for key in keys), where)
        if kind and key not in _KEYS[kind]:
            raise UsageError(f"{where}: `{key}` does not go with `{kind}`")
    if kind is None:
        raise UsageError(f"{where}: an input needs one of {', '.join(_KEYS)}")

    entry = dict(entry)
    if "dtype" in entry:
        entry["dtype"] = _dtype(str(entry["dtype"]), where, catalog)
    for key in ("requires_grad", "fixed", "keyword"):
        if not isinstance(entry.get(key, False), bool):
            raise UsageError(f"{where}: {key} must be true or false")
    if entry.get("device", "cpu") != "cpu":
        raise UsageError(f"{where}: `device` may only be cpu; without it a tensor is on the case's device")
    if "size" in entry or "strides" in entry:
        _check_layout(entry, where)
    if kind == "file":
        entry["file"] = find_file(str(entry["file"]), (".npy", ".pt", ".pth"), where, op_file)
    if kind == "size":
        _check_drawn(entry, where)
    return entry


def at_shape(inputs: Any, shape: dict[str, Any], op_file: Path, catalog: Catalog) -> Any:
    """With each `{argument: NAME}` replaced by what that field of the shape describes."""

    def entry_of(value: Any) -> Any:
        if isinstance(value, list) and any(tensors(value)):
            return list(map(entry_of, value))
        is_tensor = isinstance(value, dict) and value.keys() != {"torch"}
        return value if is_tensor else {"value": value}

    if not argument_fields(inputs):
        return inputs
    if isinstance(inputs, list):
        return [at_shape(inner, shape, op_file, catalog) for inner in inputs]
    where = f"a shape of {op_file.stem}: {inputs['argument']}"
    return parse(entry_of(shape[inputs["argument"]]), where, op_file, catalog)


def argument_fields(inputs: Any) -> set[str]:
    if isinstance(inputs, list):
        return set().union(*map(argument_fields, inputs))
    return {str(inputs["argument"])} if isinstance(inputs, dict) and "argument" in inputs else set()


def keywords(inputs: Any, where: str) -> tuple[str, ...]:
    """The names by which the last inputs are passed."""
    entries = inputs if isinstance(inputs, list) else []
    named = [entry for entry in entries if isinstance(entry, dict) and entry.get("keyword")]
    if named and entries[-len(named) :] != named:
        raise UsageError(f"{where}: those with `keyword: true` must come last")
    return tuple(str(entry["argument"]) for entry in named)


def tensors(inputs: Any) -> Iterator[dict[str, Any]]:
    if isinstance(inputs, list):
        for entry in inputs:
            yield from tensors(entry)
    elif isinstance(inputs, dict) and ("size" in inputs or "file" in inputs):
        yield inputs


def count_fields(inputs: Any) -> set[str]:
    """The fields that give a size or a stride."""
    extents = (
        extent for entry in tensors(inputs) for key in ("size", "strides") for extent in entry.get(key, ())
    )
    return {extent for extent in extents if isinstance(extent, str)}


def range_fields(inputs: Any) -> set[str]:
    return {end for entry in tensors(inputs) for end in entry.get("range", ()) if isinstance(end, str)}


def named_fields(value: Any) -> set[str]:
    """The names in every `{field: NAME}` within `value`."""
    if isinstance(value, dict):
        return {str(value["field"])} if value.keys() == {"field"} else named_fields(list(value.values()))
    return set().union(*map(named_fields, value)) if isinstance(value, list) else set()


def _check_layout(entry: dict[str, Any], where: str) -> None:
    for key in ("size", "strides"):
        if key in entry:
            entry[key] = [
                n if isinstance(n, str) else count(n, f"{where}: a {key.rstrip('s')}")
                for n in as_list(entry[key])
            ]
    if "size" not in entry or len(entry.get("strides", entry["size"])) != len(entry["size"]):
        raise UsageError(f"{where}: `strides` and `size` must be equally long")


def _check_mask(mask: Any, entry: dict[str, Any], where: str) -> None:
    if not isinstance(mask, dict) or mask.keys() not in ({"value", "share"}, {"value", "above"}):
        raise UsageError(f"{where}: `masked` takes a `value`, and either `share` or `above`")
    if not isinstance(mask["value"], int | float):
        raise UsageError(f"{where}: a masked value must be a number, such as -100 or -.inf")
    if "share" in mask and not (type(mask["share"]) in (int, float) and 0 <= mask["share"] <= 1):
        raise UsageError(f"{where}: a masked share must be from 0 to 1")
    if "above" in mask and (type(mask["above"]) is not int or len(entry["size"]) < 2):
        raise UsageError(f"{where}: `above` is the number of a diagonal, in two dimensions or more")


def _check_drawn(entry: dict[str, Any], where: str) -> None:
    if "masked" in entry:
        _check_mask(entry["masked"], entry, where)
    exact = entry.get("dtype") in _EXACT_DTYPES
    if "range" in entry:
        ends = entry["range"] = [whole_number(end) for end in as_list(entry["range"])]
        if len(ends) != 2 or not all(
            type(end) in (int, str) or (type(end) is float and not exact) for end in ends
        ):
            raise UsageError(f"{where}: `range` must be [low, high], in whole numbers for an integer dtype")
        if not any(isinstance(end, str) for end in ends) and ends[0] >= ends[1]:
            raise UsageError(f"{where}: the range {ends} is empty, since its high end is left out")
    distribution = entry.setdefault("distribution", "uniform" if exact or "range" in entry else "normal")
    if distribution not in DISTRIBUTIONS:
        raise unknown("distribution", distribution, DISTRIBUTIONS, where)
    bell = distribution in ("normal", "lognormal")
    if distribution in _ORDERED and not (exact and "range" in entry):
        raise UsageError(f"{where}: the distribution '{distribution}' needs an integer dtype and a `range`")
    for key in ("mean", "std", "range"):
        if key in entry and not (distribution in ("uniform", *_ORDERED) if key == "range" else bell):
            raise UsageError(f"{where}: `{key}` does not go with the distribution '{distribution}'")
        if key != "range" and type(entry.get(key, 0)) not in (int, float):
            raise UsageError(f"{where}: `{key}` must be a number")
    if exact and (bell or entry.get("requires_grad")):
        raise UsageError(
            f"{where}: {entry['dtype']} cannot be {distribution if bell else 'given a gradient'}"
        )
    if exact and distribution == "uniform" and entry["dtype"] != "bool" and "range" not in entry:
        raise UsageError(f"{where}: an integer input needs `range: [low, high]`")


def _dtype(typed: str, where: str, catalog: Catalog) -> str:
    name = typed.lower().removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) in (*_EXACT_DTYPES, *_FLOAT8_DTYPES):
        return name
    try:
        return str(catalog.read("dtype", typed)["torch"])
    except UsageError:
        raise unknown(
            "dtype", typed, [*catalog.options("dtype"), *_EXACT_DTYPES, *_FLOAT8_DTYPES], where
        ) from None


def find_file(name: str, suffixes: tuple[str, ...], where: str, op_file: Path) -> str:
    """In the config folder, or beside the op's file. For a Python call, both are the working folder."""
    path, config_folder = Path(name).expanduser(), op_file.parent.parent
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{where}: {name} must be a {' or '.join(suffixes)} file")
    for folder in (config_folder, op_file.parent):
        if (folder / path).is_file():
            return str((folder / path).absolute())
    raise UsageError(f"{where}: there is no file {(config_folder / path).absolute()}")
