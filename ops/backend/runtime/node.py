"""The node that `graphs.as_one_node` leaves in a graph. Importing this loads the compiler."""

import pkgutil
from typing import Any

import torch


@torch.compiler.allow_in_graph
def call_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """`name` is `module:function`. A graph can hold a name as an argument, but not a function."""
    return pkgutil.resolve_name(name)(*args, **kwargs)
