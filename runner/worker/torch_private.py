"""All that the runner takes from torch's private names. A missing one costs a figure or a fast path."""

import contextlib
import itertools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

# Each value of `params` compiles the same function again, and past the limit torch falls back to eager.
_RECOMPILES = 1024


def gpu_spin() -> Callable[[int], None] | None:
    """Queues a kernel that spins for so many cycles."""
    return getattr(torch.cuda, "_sleep", None)


def cpu_peak_bytes(work: Callable[[], Any]) -> int | None:
    """By the legacy profiler, which starts in microseconds where Kineto takes ten milliseconds."""
    try:
        autograd, profiler = torch._C._autograd, torch._C._profiler
        stop = autograd._disable_profiler_legacy
        only_memory = False, True, False, False, False
        autograd._enable_profiler_legacy(
            profiler.ProfilerConfig(profiler.ProfilerState.CPU, *only_memory, profiler._ExperimentalConfig())
        )
    except Exception:  # it is gone, or a Python caller is running a profiler of its own
        return None
    try:
        work()
    finally:
        threads = stop()
    with contextlib.suppress(AttributeError):
        events = [event for thread in threads for event in thread if str(event.kind()) == "memory_alloc"]
        return max(itertools.accumulate((event.cpu_memory_usage() for event in events), initial=0))
    return None


def has_compiled() -> bool:
    """Whether `torch.compile` may hold any code. Asking does not import it, which takes a second."""
    try:
        return bool(sys.modules["torch._dynamo.convert_frame"].input_codes.seen)
    except (KeyError, AttributeError):
        return "torch._dynamo" in sys.modules


def without_compiling() -> AbstractContextManager[Any]:
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else contextlib.nullcontext()


def many_recompiles() -> AbstractContextManager[Any]:
    with contextlib.suppress(AttributeError):
        if torch._dynamo.config.recompile_limit < _RECOMPILES:
            patched: AbstractContextManager[Any] = torch._dynamo.config.patch(recompile_limit=_RECOMPILES)
            return patched
    return contextlib.nullcontext()
