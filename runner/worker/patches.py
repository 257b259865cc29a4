"""Finds the functions that have been replaced, in the clock, in the runner and in torch."""

import functools
import gc
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.worker import torch_private

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_CLOCK = (time, statistics, math, random, random.Random, torch.cuda, torch.cuda.Event, torch.cuda.Stream)
# What a rival, a reference or a check is likely to call.
_LIBRARIES = (torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.linalg, torch.autograd, np)
_ABSENT = object()


class Name(NamedTuple):
    owner: Any  # a module or a class
    attribute: str

    def __str__(self) -> str:
        module = "" if isinstance(self.owner, ModuleType) else f"{self.owner.__module__}."
        return f"{module}{self.owner.__name__}.{self.attribute}"

    @property
    def measures(self) -> bool:
        """Whether it is part of the clock or of the runner."""
        return self.owner not in _LIBRARIES


Patches = dict[Name, Any]


class Originals:
    """The functions as they are now."""

    def __init__(self) -> None:
        self._owners = [*_CLOCK, *_LIBRARIES, *_runner(len(sys.modules))]
        self._dicts = list(map(_dict_of, self._owners))
        self._saved, self._versions = [one.copy() for one in self._dicts], self._now()

    def restore(self) -> Patches:
        """Returns the patches that it has undone."""
        found: Patches = {}
        if (now := self._now()) != self._versions:
            for place, owner in enumerate(self._owners):
                if now[place] != self._versions[place]:
                    for attribute, original, value in _replaced(owner, self._saved[place]):
                        found[Name(owner, attribute)] = value
                        apply({Name(owner, attribute): original})
                    self._saved[place] = self._dicts[place].copy()
            self._versions = self._now()
        return found

    def _now(self) -> list[object]:
        return list(map(torch_private.dict_version, self._dicts))


def apply(patches: Patches) -> None:
    for (owner, attribute), value in patches.items():
        if value is not _ABSENT:
            setattr(owner, attribute, value)
        elif attribute in vars(owner):
            delattr(owner, attribute)


def _dict_of(owner: Any) -> dict[str, Any]:
    """A class shows only a view of its own."""
    found: dict[str, Any] = gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)
    return found


def _replaced(owner: Any, saved: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """torch's patches of itself, as when its compiler is imported, must stay."""
    now, parents = dict(vars(owner)), getattr(owner, "__mro__", ())[1:]
    for attribute in saved.keys() | now.keys():
        original, value = saved.get(attribute, _ABSENT), now.get(attribute, _ABSENT)
        if value is not original:
            is_inherited = original is _ABSENT and any(attribute in vars(parent) for parent in parents)
            file = getattr(getattr(value, "__code__", None), "co_filename", "")
            if (callable(original) or is_inherited) and not str(file).startswith(_TORCH_FOLDER):
                yield attribute, original, value


@functools.lru_cache(1)
def _runner(imported: int) -> list[Any]:
    """Its modules and their classes, which are sought again once more modules are `imported`."""
    modules = [
        one for name, one in list(sys.modules.items()) if name.startswith(("runner.core.", "runner.worker."))
    ]
    members = ((module.__name__, one) for module in modules for one in vars(module).values())
    return [*modules, *(one for name, one in members if isinstance(one, type) and one.__module__ == name)]
