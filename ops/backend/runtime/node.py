"""The node that `graphs.as_one_node` leaves in a graph. Importing this loads the compiler."""

from typing import Any

import torch

from ops.backend.runtime.graphs import BY_NAME


@torch.compiler.allow_in_graph
def call_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return BY_NAME[name](*args, **kwargs)
