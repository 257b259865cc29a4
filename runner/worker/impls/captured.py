"""The tensors that a Python caller's functions use without being given them.

A closure, a module and a function of globals all have some. They are the caller's own, so they must end as
they began, and the baseline needs them in float64 to serve as the reference.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from runner.core.case import Call
from runner.worker import torch_private
from runner.worker.arguments import Snapshot, is_dense, leaves, tensor_of
from runner.worker.impls.binding import Work


class _Substitution(TorchFunctionMode):
    """Gives torch's functions a substitute for each tensor that the call was not given and did not make."""

    def __init__(self, given: Any, substitute: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.devices: set[torch.device] = set()
        self._substitute = substitute
        self._own = WeakIdKeyDictionary()
        self._substitutes: dict[int, Tensor] = {}  # by the original's id
        self._originals: dict[int, Tensor] = {}  # by the substitute's
        self._note_own(given)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.resolved((args, kwargs or {}))
        result = func(*args, **kwargs)
        self._note_own(result)
        # `self.total += x` must not leave a substitute in the caller's object.
        return self._originals.get(id(result), result)

    def resolved(self, values: Any) -> Any:
        return torch_private.tree_map_only(Tensor, self._resolve, values)

    def made(self) -> list[Tensor]:
        """Those that the call was given or has made, and that still exist."""
        return list(self._own)

    def _resolve(self, tensor: Tensor) -> Tensor:
        self.devices.add(tensor.device)
        if tensor in self._own or not is_dense(tensor):
            return tensor
        if id(tensor) not in self._substitutes:
            substitute = self._substitutes[id(tensor)] = self._substitute(tensor)
            self._originals[id(substitute)] = tensor
        return self._substitutes[id(tensor)]

    def _note_own(self, values: Any) -> None:
        for leaf in leaves(values):
            if isinstance(leaf, Tensor) and id(leaf) not in self._originals:
                self._own[leaf] = True


def in_float64(work: Work, args: tuple[Any, ...], dtype: torch.dtype) -> Any:
    """Calls `work` on float64 copies of the floats that it has captured. `dtype` is the case's."""

    def widened(tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
        return copy.requires_grad_(tensor.requires_grad)

    with torch_private.without_compiling(), _Substitution(args, widened) as substitution:
        result = work()
    result = torch_private.tree_map_only(
        Tensor, lambda one: one.detach().clone(), substitution.resolved(result)
    )
    # What it made and kept, as in a cache, is now in an object of the caller's, who never asked for float64.
    given = set(map(id, leaves(args)))
    for tensor in substitution.made():
        if tensor.dtype == torch.float64 and is_dense(tensor) and id(tensor) not in given:
            tensor.data = tensor.data.to(dtype)
    return result


class Captured:
    def __init__(self) -> None:
        self._snapshots: dict[int, Snapshot] = {}
        self._attributes: dict[tuple[int, str], Callable[[], None]] = {}  # each puts one back
        self._names: dict[int, str] = {}
        self._used: dict[int, list[Tensor]] = {}  # by the id of the `Call`

    def discover(self, call: Call, work: Work, args: tuple[Any, ...]) -> tuple[Any, set[torch.device]]:
        """Runs `work` once to see what it uses, and returns its result and its tensors' devices."""
        used = self._used[id(call)] = []
        modules: list[nn.Module] = []
        given = {_storage_of(leaf) for leaf in leaves(args) if is_dense(leaf)}

        def keep(leaf: Any) -> None:
            if is_dense(leaf) and id(leaf) not in self._snapshots and _storage_of(leaf) not in given:
                self._snapshots[id(leaf)] = Snapshot(leaf)

        def on_tensor(tensor: Tensor) -> Tensor:
            keep(tensor)
            used.append(tensor)
            if tensor.requires_grad and tensor.is_leaf:
                keep(tensor.grad)
                self._keep_attribute(tensor, "grad")
            return tensor

        def on_module(module: nn.Module, _: Any) -> None:
            modules.append(module)
            for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
                if isinstance(value, Tensor):
                    self._keep_attribute(module, name)
            # A scripted module's calls of torch do not pass through Python.
            if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
                substitution.resolved(list(leaves(module)))

        with _watching_modules(on_module), _Substitution(args, on_tensor) as substitution:
            result = work()
        for leaf in leaves(result):
            keep(leaf)  # a checked result is overwritten, and this one may be kept somewhere

        for name, parameter in (pair for module in modules for pair in module.named_parameters()):
            self._names.setdefault(id(parameter), name)
        return result, {
            *substitution.devices,
            *(leaf.device for leaf in leaves(result) if isinstance(leaf, Tensor)),
        }

    def fork(self) -> "Captured":
        """What it discovers later is forgotten with it."""
        twin = Captured()
        vars(twin).update({name: dict(held) for name, held in vars(self).items()})
        return twin

    def knows(self, call: Call) -> bool:
        return id(call) in self._used

    def tensors(self, call: Call) -> list[Tensor]:
        return self._used.get(id(call), [])

    def everything(self) -> list[Tensor]:
        return [snapshot.view for snapshot in self._snapshots.values()]

    def parameters(self, call: Call) -> dict[str, Tensor]:
        """Those that require a gradient. Two calls' modules give alike parameters the same name."""
        found: dict[str, Tensor] = {}
        for tensor in self.tensors(call):
            if tensor.requires_grad and tensor.is_leaf:
                name = self._names.setdefault(id(tensor), f"captured tensor {len(self._names)}")
                name = f"{name} {list(tensor.shape)}"
                found[f"{name} {len(found)}" if name in found else name] = tensor
        return found

    def restore(self) -> None:
        for put_back in self._attributes.values():
            put_back()
        # Where two overlap, the earlier one knows what was there first.
        for snapshot in reversed(self._snapshots.values()):
            if snapshot.changed():
                with torch.inference_mode():
                    snapshot.restore()

    def _keep_attribute(self, owner: Any, name: str) -> None:
        put_back = functools.partial(setattr, owner, name, getattr(owner, name))
        self._attributes.setdefault((id(owner), name), put_back)


@contextlib.contextmanager
def _watching_modules(hook: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    with torch_private.without_compiling(), nn.modules.module.register_module_forward_pre_hook(hook):
        yield


def _storage_of(leaf: Any) -> int:
    return tensor_of(leaf).untyped_storage().data_ptr()
