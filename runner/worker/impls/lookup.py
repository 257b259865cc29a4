"""From a dotted path to the function that it names."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from runner.core.case import Function
from runner.core.errors import UsageError, suggest
from runner.worker import side_effects


class NamesNothing(UsageError):
    """The path is a mistake. Whatever else importing raises is the fault of the module."""


def find(function: Function) -> Any:
    """Each time, the process is changed as importing its module changed it."""
    if not isinstance(function, str):
        return function
    reached, *rest = function.split(".")
    found: Any = _imported(reached)
    for name in rest:
        if not hasattr(found, name):
            if not (hasattr(found, "__path__") and importlib.util.find_spec(f"{reached}.{name}")):
                hint = suggest(name, [known for known in dir(found) if not known.startswith("_")])
                file = getattr(found, "__file__", None)  # an installed module hides a config folder's
                hint += f" (it was imported from {file})" * bool(file and not hint)
                raise NamesNothing(f"cannot import {function}: {reached} has no '{name}'{hint}")
            _imported(f"{reached}.{name}")
        found, reached = getattr(found, name), f"{reached}.{name}"
        if isinstance(found, ModuleType):
            side_effects.repeat(found)
    if not callable(found):
        raise NamesNothing(f"{function} is a {type(found).__name__}, not a function")
    return found


def _imported(name: str) -> ModuleType:
    return side_effects.repeat(
        sys.modules.get(name) or side_effects.loaded(lambda: importlib.import_module(name))
    )
