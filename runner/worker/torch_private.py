"""All that the runner takes from torch's private names. A missing one costs a figure or a fast path."""

import contextlib
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

# Each value of `params` compiles the same function again, and past the limit torch falls back to eager.
_RECOMPILES = 1024

# A function that reads a setting of the process, and one that writes it.
Accessors = tuple[Callable[[], Any], Callable[[Any], object]]
# Settings that have public accessors, or that belong to a call in progress.
_NOT_SWITCHES = re.compile(
    "tf32|precision$|algorithms|default_|tracing|graph_exec|dispatch|torch_function|value_trace|thread_name"
)


def switches() -> dict[str, Accessors]:
    """Every pair of a getter and a setter in torch's core, which finds a new version's switches too."""
    found: dict[str, Accessors] = {}
    for name in dir(torch._C):
        if re.match("(_cuda)?_set_", name) and not _NOT_SWITCHES.search(name):
            getter = name.replace("_set_", "_get_", 1)
            getter = f"_get_{name.removeprefix('_set_sdp_use_')}_sdp_enabled" if "sdp_use" in name else getter
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):
                (read := getattr(torch._C, getter))()
                found[name] = read, functools.partial(_set, getattr(torch._C, name))
    return found


def backend_readers() -> list[Callable[[], Any]]:
    """With `switches`, they read what the attributes of `torch.backends` do, but more quickly."""
    with contextlib.suppress(AttributeError, RuntimeError):
        pairs = [("generic", "all"), *itertools.product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn"))]
        found = [functools.partial(torch._C._get_fp32_precision_getter, *pair) for pair in pairs]
        einsum = vars(torch.backends.opt_einsum), vars(torch.backends.opt_einsum.m)  # type: ignore[attr-defined]
        found += [functools.partial(held.get, name) for held in einsum for name in ("enabled", "strategy")]
        if found[0]() and "_set_cudnn_benchmark" in switches():
            return [*found, torch._C._get_default_device]
    return []


def default_device() -> torch.device | None:
    """What `set_default_device` was given. The public getter does not tell the CPU from None."""
    if held := getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None):
        return getattr(getattr(held, "device_context", None), "device", None)
    return None if (device := torch.get_default_device()).type == "cpu" else device


def hooks() -> dict[str, Accessors]:
    """The modes that are active, and the hooks that all modules call."""
    found: dict[str, Accessors] = {}
    with contextlib.suppress(ImportError, AttributeError):
        from torch.utils import _python_dispatch as dispatch

        for kind, owner in (("function", torch.overrides), ("dispatch", dispatch)):
            read = getattr(owner, f"_get_current_{kind}_mode_stack")
            found[f"{kind}_modes"] = read, functools.partial(_stack, read, owner._pop_mode, owner._push_mode)
    for name, held in vars(torch.nn.modules.module).items():
        if name.startswith("_global_") and isinstance(held, dict):
            found[name] = held.copy, functools.partial(_refill, held)
    return found


def _set(setter: Callable[..., object], value: Any) -> None:
    setter(*value) if isinstance(value, tuple) else setter(value)


def _stack(
    read: Callable[[], list[Any]], pop: Callable[[], Any], push: Callable[[Any], Any], modes: Any
) -> None:
    for _ in read():
        pop()
    for mode in modes:
        push(mode)


def _refill(held: dict[Any, Any], content: dict[Any, Any]) -> None:
    held.clear()
    held.update(content)


def _dict_version() -> Callable[[dict[str, Any]], object]:
    try:
        return torch._C._dynamo.guards.dict_version
    except AttributeError:
        return lambda held: list(map(id, held.values()))


# Changes whenever the dict does, as long as its old values are kept alive.
dict_version = _dict_version()


def current_stream(gpu: int) -> Callable[[], int]:
    """Gives the driver's handle of that GPU's current stream."""
    if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return functools.partial(quick, gpu)
    return lambda: torch.cuda.current_stream(gpu).cuda_stream


def allocator(like: torch.Tensor, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes empty tensors on the current device. The quick way is hidden from `watching_operators`."""
    form = tuple(like.shape), like.stride()
    with contextlib.suppress(AttributeError):
        if not torch._C._len_torch_dispatch_stack():
            quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
            return functools.partial(quick, *form, like.dtype)
    return functools.partial(torch.empty_strided, *form, dtype=like.dtype, device=device)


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


def every_operator(on_operator: Callable[[Any, Any, Any], Any]) -> AbstractContextManager[Any]:
    """Has `on_operator(operator, args, kwargs)` run each operator that has a kernel of its own.

    A subclass of tensors, and an operator that only calls others, first come down to those.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    key = torch._C.DispatchKey

    @functools.cache
    def only_calls_others(func: Any) -> bool:
        with contextlib.suppress(AttributeError, RuntimeError):
            has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
            own = key.CPU, key.CUDA, key.CompositeExplicitAutograd
            return bool(has(key.CompositeImplicitAutograd)) and not any(map(has, own))
        return False

    class Every(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
                return NotImplemented
            if not only_calls_others(func):
                return on_operator(func, args, kwargs or {})
            with self:
                return func._op_dk(key.CompositeImplicitAutograd, *args, **kwargs or {})

    return Every()


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return any(getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


def is_within_compiled() -> bool:
    """Whether a function from `torch.compile` is on the stack, compiled or not."""
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))


def is_profiling() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def schema(operator: Any) -> Any:
    """None for one that takes functions, as `torch.cond` does."""
    return getattr(operator, "_schema", None)


def custom_op_function(operator: Any) -> Callable[..., Any] | None:
    """What `torch.library.custom_op` made it from."""
    with contextlib.suppress(AttributeError, KeyError):
        function: Callable[..., Any] = torch._library.custom_ops.OPDEFS[operator.name()]._init_fn
        return function
    return None


def registering_files(operator: Any) -> list[str]:
    with contextlib.suppress(AttributeError):
        return re.findall(r"registered at (.+?):\d+", torch._C._dispatch_dump(operator.name()))
    return []


def next_autograd_number() -> int:
    """Autograd numbers the nodes that this thread makes, in order."""
    return int(torch._C._autograd._get_sequence_nr())


def running_autograd_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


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
