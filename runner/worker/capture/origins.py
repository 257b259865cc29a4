"""The Python by which another process reaches a custom operator or a module, with none of its tensors."""

import hashlib
import io
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from runner.core.errors import describe
from runner.core.step import MODULE_FIELD, PICKLED
from runner.worker import torch_private
from runner.worker.capture.values import Unreplayable
from runner.worker.observers.provenance import INSTALLED

# A longer list in a module is taken for data, such as logged values or a vocabulary.
MOST_SETTINGS = 8
_HERE = "from runner.worker.capture import origins\n\n"


class Origin(NamedTuple):
    function: str = ""
    code: str = ""
    folders: tuple[str, ...] = ()


class Pickled(NamedTuple):
    file: str
    tensors: list[Tensor]  # that were left out, in the order in which they are put back
    folders: tuple[str, ...]


def of_operator(operator: Any, folder: Path) -> Origin:
    path = f"torch.ops.{operator}"
    if operator.namespace == "aten":
        return Origin(path)
    if function := torch_private.custom_op_function(operator):
        if function.__module__ == "__main__" or "<locals>" in function.__qualname__:
            if (saved := pickled(function, folder)).tensors:
                raise Unreplayable("its function holds tensors that are not its arguments")
            return Origin("", f'{_HERE}call = origins.unpickled(__file__, "{saved.file}")\n', saved.folders)
        names = [function.__module__]
    else:
        files = {
            getattr(one, "__dict__", {}).get("__file__"): name for name, one in sys.modules.copy().items()
        }
        names = [files[file] for file in torch_private.registering_files(operator) if file in files]
        names += [
            name for name in sys.modules if name.partition("_")[0] == operator.namespace and "." not in name
        ]
        if "__main__" in names:
            raise Unreplayable("the main script registers it: move that to a module which can be imported")
    names = list(dict.fromkeys(names))
    lines = ["import torch", *(f"import {name}" for name in names), ""]
    if not _folders(names) and operator.namespace not in "".join(names):
        lines += [f"torch.ops.load_library({file!r})" for file in sorted(torch.ops.loaded_libraries)]
    return Origin("", "\n".join([*lines, f"call = {path}\n"]), _folders(names))


def of_module(tensors: int, folders: tuple[str, ...]) -> Origin:
    call = f"origins.module_call(__file__, case, {tensors}, args, kwargs)"
    return Origin("", f"{_HERE}\ndef setup(case, *args, **kwargs):\n    return {call}\n", folders)


def pickled(value: Any, folder: Path, with_data: bool = False) -> Pickled:
    try:
        (pickler := _WithoutTensors(stream := io.BytesIO(), with_data)).dump(value)
    except Unreplayable:
        raise
    except Exception as error:
        raise Unreplayable(f"it cannot be pickled: {describe(error)}") from None
    file = f"{hashlib.sha256(stream.getvalue()).hexdigest()[:8]}.pkl"
    (folder / PICKLED).mkdir(exist_ok=True)
    (folder / PICKLED / file).write_bytes(stream.getvalue())
    return Pickled(file, pickler.tensors, _folders(pickler.modules))


def unpickled(beside: str, file: str, tensors: tuple[Tensor, ...] = ()) -> Any:
    """A captured folder is code, as any config folder is."""

    class WithTensors(pickle.Unpickler):
        def persistent_load(self, place: int) -> Tensor:
            return tensors[place]

    with (Path(beside).with_name(PICKLED) / file).open("rb") as stream:
        return WithTensors(stream).load()


def module_call(
    beside: str, case: Any, tensors: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """The last of `args` are the module's own tensors."""
    args, own = args[: len(args) - tensors], args[len(args) - tensors :]
    module = unpickled(beside, case.shape[MODULE_FIELD], own)
    # A rival would stand in `forward`. It too would pay for the module's call, and to look its parameters up.
    for part in module.modules():
        vars(part).update(part.named_parameters(recurse=False))
    forward = module if torch_private.has_forward_hooks(module) else module.forward
    return lambda: forward(*args, **kwargs)


def tensor_names(module: nn.Module, tensors: list[Tensor]) -> list[str]:
    named = {id(one): name for name, one in (*module.named_buffers(), *module.named_parameters())}
    return [named.get(id(one), f"tensor{place}").replace(".", "_") for place, one in enumerate(tensors)]


class _WithoutTensors(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, with_data: bool) -> None:
        super().__init__(stream)
        self._with_data = with_data
        self.tensors: list[Tensor] = []
        self.modules: set[str] = set()
        self._places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not self._with_data and _count_values(value) > MOST_SETTINGS:
            raise Unreplayable(f"it holds a {type(value).__name__} that may be data, which was not asked for")
        if isinstance(value, type | FunctionType):
            self.modules.add(value.__module__ or "")
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._places[id(value)]


def _count_values(value: Any) -> int:
    """The distinct numbers and texts of a list, however it nests. An array always counts as data."""
    if isinstance(value, np.ndarray):
        return MOST_SETTINGS + 1
    leaves = torch_private.tree_leaves(list(value)) if isinstance(value, list | set | deque) else ()
    return len({one for one in leaves if isinstance(one, int | float | str)})


def _folders(modules: Iterable[str]) -> tuple[str, ...]:
    """Those that must be on the import path, for the modules that are not installed."""
    found = set()
    for name in modules:
        if (file := getattr(sys.modules.get(name), "__file__", None)) and not file.startswith(INSTALLED):
            path = Path(file).resolve()
            found.add(str(path.parents[name.count(".") + (path.name == "__init__.py")]))
    return tuple(sorted(found - {str(Path(__file__).resolve().parents[3])}))
