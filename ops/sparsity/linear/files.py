"""Saves and loads a model with converted layers as one safetensors file."""

import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ops.backend.runtime.torch_private import buffers_of, parameters_of
from ops.sparsity.linear import layers, packing, walk
from ops.sparsity.linear.weight import SparseWeight

Model = TypeVar("Model", bound=nn.Module)

_KEY = "opsweep"  # of the file's metadata


class _Slot(NamedTuple):
    name: str
    module: nn.Module
    attribute: str
    tensor: Tensor


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes all the parameters and buffers, with converted weights as they are stored."""
    from safetensors.torch import save_file

    slots = list(_slots(model))
    for name in model.state_dict().keys() - {slot.name for slot in slots}:
        raise ValueError(f"'{name}' is no parameter and no buffer, and only those can be saved")
    tensors, tied, converted, first, memories = {}, {}, [], dict[int, str](), set[Any]()
    for name, _, _, tensor in slots:
        if tensor.is_meta:
            raise ValueError(f"'{name}' is on the meta device, so it has no values to save")
        if first.setdefault(id(tensor), name) != name:
            tied[name] = first[id(tensor)]
        elif isinstance(tensor, SparseWeight):
            tensors[name] = packing.packed(tensor)
            converted.append(name)
        else:  # safetensors refuses tensors that share memory
            is_shared = walk.memory_of(tensor) in memories
            tensors[name] = tensor.detach().to("cpu", copy=is_shared).contiguous()
            memories.add(walk.memory_of(tensor))
    sums = {name: _checksum(one) for name, one in tensors.items() if name not in converted}
    about = {"format_version": packing.FORMAT_VERSION, "converted": converted, "tied": tied, "crc32": sums}
    if not (target := Path(path).resolve()).parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent}")
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors makes its files private, whatever the umask
        save_file(tensors, draft, {"format": "pt", _KEY: json.dumps(about)})
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load_(model: Model, path: str | os.PathLike[str], device: torch.device | str | None = None) -> Model:
    """Gives `model` the tensors that `save` wrote, in their saved dtypes, and returns it.

    The model may be dense, converted, or on the meta device. Tensors go to `device`, or else where the
    model's are, with the CPU for the meta device. After an error the model is as it was.
    """
    from safetensors import SafetensorError, safe_open

    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file of `save`, or use from_pretrained")
    slots = list(_slots(model))
    try:
        with safe_open(os.fspath(path), "pt") as file:
            loaded = _read(file, slots, set(model.state_dict()), device)
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    for name, module, attribute, _ in slots:
        if name in loaded:
            setattr(module, attribute, loaded[name])
            if isinstance(loaded[name], SparseWeight):
                layers.describe(module)
    return model


def _read(
    file: Any, slots: list[_Slot], needed: set[str], device: torch.device | str | None
) -> dict[str, Tensor]:
    if _KEY not in (file.metadata() or {}):
        raise ValueError("it was not written by ops.sparsity.save")
    try:
        about = json.loads(file.metadata()[_KEY])
        packing.require_known(about["format_version"])
        converted, tied, sums = set(about["converted"]), dict(about["tied"]), dict(about["crc32"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"its metadata is damaged ({error})") from None
    stored = {*file.keys(), *tied}
    missing = (needed | {slot.name for slot in slots if slot.tensor.is_meta}) - stored
    for names, cause in ((missing, "it lacks"), (stored - {slot.name for slot in slots}, "the model lacks")):
        if names:
            raise ValueError(f"{cause} '{min(names)}'" + f" and {len(names) - 1} more" * (len(names) > 1))

    made: dict[str, Tensor] = {}
    for name, module, attribute, old in (slot for slot in slots if slot.name in stored):
        place = torch.device(device or ("cpu" if old.is_meta else old.device))
        try:
            if (key := tied.get(name, name)) not in made:
                tensor = file.get_tensor(key)
                if key not in converted and _checksum(tensor) != sums.get(key):
                    raise ValueError("it is damaged: its checksum does not match")
                tensor = packing.unpacked(tensor, place) if key in converted else tensor.to(place, copy=True)
                learns = old.requires_grad and tensor.is_floating_point() and key not in converted
                made[key] = nn.Parameter(tensor, learns) if attribute in parameters_of(module) else tensor
            made[name] = made[key]
            layers.require_fit(made[name], old.shape, module, attribute)
        except ValueError as error:
            raise ValueError(f"'{name}': {error}") from None
    return made


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(packing.bytes_of(tensor), zlib.crc32(str(tensor.dtype).encode()))


def _slots(model: nn.Module) -> Iterator[_Slot]:
    """With the buffers that a `state_dict` leaves out, which a model on the meta device needs too."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
            if tensor is not None:
                yield _Slot(f"{prefix}.{attribute}" if prefix else attribute, module, attribute, tensor)
