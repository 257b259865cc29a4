"""Readies a Python caller's functions to be sent to a worker."""

import contextlib
import dataclasses
import inspect
import os
import sys
from collections.abc import Iterator, Sequence

import cloudpickle

from runner.core.case import Case
from runner.core.errors import UsageError, describe


@contextlib.contextmanager
def sendable(cases: Sequence[Case]) -> Iterator[None]:
    """A module that a worker could not import, as pytest may have loaded, travels with its functions."""
    impls = {impl.name: impl for case in cases for impl in case.impls}
    functions = [case.inputs for case in cases]
    for impl in impls.values():
        functions += [impl.call.function, impl.reference.function]
        functions += [getattr(impl, field.name) for field in dataclasses.fields(impl)]
    names = {getattr(function, "__module__", None) or "" for function in functions if callable(function)}
    with contextlib.ExitStack() as stack:
        for name in names - cloudpickle.list_registry_pickle_by_value() - {"__main__"}:
            is_file = inspect.ismodule(module := sys.modules.get(name)) and hasattr(module, "__file__")
            if is_file and not _can_be_found(name.partition(".")[0]):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        for name, impl in impls.items():
            try:
                with open(os.devnull, "wb") as nowhere:
                    cloudpickle.dump(impl.call, nowhere)
            except Exception as error:
                raise UsageError(f"the impl {name} cannot be sent to a worker: {describe(error)}") from None
        yield


def _can_be_found(package: str) -> bool:
    """`importlib.util.find_spec` would answer from the modules that are loaded."""
    return any(finder.find_spec(package, None) for finder in sys.meta_path)
