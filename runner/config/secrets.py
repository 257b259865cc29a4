"""Text from `${oc.env:...}` may be a secret, so a stored job holds the reference in its place."""

import copy
from collections.abc import Iterator
from typing import Any

from runner.config.schema import Config
from runner.core.errors import UsageError

KEY = "from_environment"  # of a job: the path of each such text within it, with its reference
_Path = list[Any]


def found(resolved: Config, written: Config) -> list[tuple[_Path, str]]:
    """In the op. A row is known by its op's name, its `params` and the keys that are swept, so those stay."""
    texts = list(_interpolated(resolved["op"], written["op"], ["op"]))
    direct = [value for _, value, reference in texts if "oc.env" in reference and value]
    return [
        (path, reference)
        for path, value, reference in texts
        if any(secret in value for secret in direct)
        and not ("params" in path or path == ["op", "name"] or ".".join(map(str, path)) in resolved["swept"])
    ]


def values(job: Config) -> tuple[str, ...]:
    return tuple(_holder(job, path)[path[-1]] for path, _ in job.get(KEY, ()))


def hidden(job: Config) -> Config:
    job = copy.deepcopy(job) if job.get(KEY) else job
    for path, reference in job.get(KEY, ()):
        _holder(job, path)[path[-1]] = reference
    return job


def revealed(stored: Config) -> Config:
    """Reads this process's environment."""
    if not stored.get(KEY):
        return stored
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    job, config = copy.deepcopy(stored), OmegaConf.create({k: v for k, v in stored.items() if k != KEY})
    for path, _ in stored[KEY]:
        try:
            _holder(job, path)[path[-1]] = _holder(config, path)[path[-1]]
        except OmegaConfBaseException as error:
            raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return job


def _holder(config: Any, path: _Path) -> Any:
    for step in path[:-1]:
        config = config[step]
    return config


def _interpolated(value: Any, written: Any, path: _Path) -> Iterator[tuple[_Path, str, str]]:
    """Each text that an interpolation gave. One that gave a whole mapping or list counts by its texts."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            inner = written[key] if type(written) is type(value) else f"{written[:-1]}.{key}}}"
            if type(written) is type(value) or ":" not in written:
                yield from _interpolated(value[key], inner, [*path, key])
    elif isinstance(value, str) and isinstance(written, str) and "${" in written:
        yield path, value, written
