"""All that the runner takes from torch's private names. A missing one costs a figure or a fast path."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def compiling_for_benchmarks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError):
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=_RECOMPILES))
        yield


def reusable_backward() -> AbstractContextManager[Any]:
    """A compiled backward pass may otherwise overwrite what the forward pass saved, and so run only once."""
    with contextlib.suppress(KeyError, AttributeError):
        patched: AbstractContextManager[Any] = sys.modules["torch._functorch.config"].patch(
            donated_buffer=False
        )
        return patched
    return contextlib.nullcontext()


def watching_operators(
    on_operator: Callable[[str, Callable[[], Any], Any], Any],
) -> AbstractContextManager[Any]:
    """Has `on_operator(name, run, arguments)` run each of torch's own operators, also for C++ code."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError:
        return contextlib.nullcontext()

    class Watching(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch imports its compiler, which takes a second

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func.namespace == "aten":
                return on_operator(func.__name__, lambda: func(*args, **kwargs), (args, kwargs))
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if types or not tensors:
                return func(*args, **kwargs)
            # A custom operator's own kernel, with this mode back on to see what it allocates.
            key = "CUDA" if any(tensor.is_cuda for tensor in tensors) else "CPU"
            with self:
                return func.redispatch(
                    torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs
                )

    return Watching()
