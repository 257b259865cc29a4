"""Named sweeps: the files of conf/sweep/, as lists of parts."""

from typing import Any

from runner.config.catalog import Catalog
from runner.config.schema import as_list
from runner.core.errors import UsageError

Part = dict[str, list[Any]]  # the values of each dotted key


def parts(names: list[Any], catalog: Catalog, outer: tuple[str, ...] = ()) -> list[tuple[str, Part]]:
    """Each part with its files. A part that names other sweeps stands for theirs, and its own keys win."""
    found = []
    for name in (catalog.resolve("sweep", str(name).strip()) for name in names):
        file, common = str(catalog.options("sweep")[name]), catalog.read("sweep", name)
        if name in outer:
            raise UsageError(f"{file}: the sweep includes itself: {' > '.join([*outer, name])}")
        common.pop("description", None)
        written = as_list(common.pop("parts", {}))
        if not written or not all(isinstance(part, dict) for part in written):
            raise UsageError(f"{file}: `parts` must be a list of overrides by key")
        for part in (_flatten(common) | _flatten(part) for part in written):
            if "sweep" not in part:
                found.append((file, part))
                continue
            try:
                included = parts(_names(part.pop("sweep")), catalog, (*outer, name))
            except UsageError as error:
                raise UsageError(f"{file}: {error}") if str(error).startswith("unknown") else error from None
            found += [(f"{file} > {source}", inner | part) for source, inner in included]
    return found


def _names(values: list[Any]) -> list[str]:
    return ",".join(map(str, values)).split(",")


def _flatten(overrides: dict[str, Any], prefix: str = "") -> Part:
    flat: Part = {}
    for key, value in overrides.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:  # Hydra's own keys cannot be swept, so a list is one value there
            flat[f"{prefix}{key}"] = [value] if f"{prefix}{key}".startswith("hydra.") else as_list(value)
    return flat
