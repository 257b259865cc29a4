"""torch's process-wide settings, and Numba's thread count, as one table."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from runner.core.errors import unknown
from runner.worker import torch_private

_UNKNOWN = "unknown"


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(path: str) -> _Switch:
    owner, _, name = f"backends.{path}".rpartition(".")
    read = _bound(lambda: functools.partial(getattr, operator.attrgetter(owner)(torch), name))

    def write(value: Any) -> None:
        # A precision that is "none" follows the one above it, and reads as that one does.
        for attempt in ("none", value) if name == "fp32_precision" else (value,):
            if _read(read) != value:
                setattr(operator.attrgetter(owner)(torch), name, attempt)

    return _Switch(read, write)


def _functions(read: str, write: str, *args: Any) -> _Switch:
    reader = _bound(lambda: functools.partial(operator.attrgetter(read)(torch), *args))
    return _Switch(reader, lambda value: operator.attrgetter(write)(torch)(*args, value))


def _bound(bind: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    """A reader is looked up once, since it runs after each turn. This torch may not have it."""
    try:
        return bind()
    except AttributeError:
        return lambda: _UNKNOWN


def _numba_threads() -> int | None:
    """None stands for all that Numba has, as when it has not started them. Asking it would start them."""
    if numba := sys.modules.get("numba"):
        with contextlib.suppress(ValueError):
            numba.threading_layer()
            if (count := numba.get_num_threads()) < numba.config.NUMBA_NUM_THREADS:
                return int(count)
    return None


def _set_numba_threads(count: int | None) -> None:
    if numba := sys.modules.get("numba"):
        most = numba.config.NUMBA_NUM_THREADS
        if (wanted := min(count or most, most)) != (_numba_threads() or most):
            numba.set_num_threads(wanted)


def _flushes_subnormals() -> bool:
    return sys.float_info.min / 2 == 0


# These hold objects of this process, and run code at each call of torch, of a module or of any function.
HOOKS = {
    "device": _Switch(torch_private.default_device, torch.set_default_device),
    **{name: _Switch(*pair) for name, pair in torch_private.hooks().items()},
    "profile_function": _Switch(sys.getprofile, sys.setprofile),
    "trace_function": _Switch(sys.gettrace, sys.settrace),
}
# Writing one may change those after it, so the general come before the particular.
_ATTRIBUTES = """
    cudnn.allow_tf32 fp32_precision cudnn.fp32_precision mkldnn.fp32_precision cuda.matmul.fp32_precision
    cudnn.conv.fp32_precision cudnn.rnn.fp32_precision mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision
    mkldnn.rnn.fp32_precision cudnn.enabled cudnn.benchmark cudnn.deterministic mkldnn.enabled
    mkldnn.deterministic cuda.matmul.allow_fp16_reduced_precision_reduction
    cuda.matmul.allow_bf16_reduced_precision_reduction cuda.matmul.allow_fp16_accumulation opt_einsum.enabled
    opt_einsum.strategy
"""
_SWITCHES = {
    "numba_threads": _Switch(_numba_threads, _set_numba_threads),  # starting Numba's resets torch's
    "threads": _Switch(torch.get_num_threads, torch.set_num_threads),
    "grad": _Switch(torch.is_grad_enabled, torch.set_grad_enabled),
    "dtype": _Switch(torch.get_default_dtype, torch.set_default_dtype),
    "matmul_precision": _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{path: _attribute(path) for path in _ATTRIBUTES.split()},
    "deterministic": _Switch(
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    **{
        f"{kind}_sdp": _functions(f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"{device}_autocast_{name}": _functions(read, f"set_autocast_{name}", device)
        for device in ("cpu", "cuda")
        for name, read in (("enabled", "is_autocast_enabled"), ("dtype", "get_autocast_dtype"))
    },
    "autocast_cache": _functions("is_autocast_cache_enabled", "set_autocast_cache_enabled"),
    "attention_fast_path": _functions(
        "backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"
    ),
    "anomaly": _Switch(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda value: torch.set_anomaly_enabled(*value),
    ),
    "flush_subnormals": _Switch(_flushes_subnormals, torch.set_flush_denormal),
    **{name: _Switch(*pair) for name, pair in torch_private.switches().items()},
    **HOOKS,
}
_QUICK = torch_private.backend_readers()
# A default device is also a function mode.
_COVERED = {*_ATTRIBUTES.split(), "device"} if _QUICK else set()
_WATCHED = [*_QUICK, *(switch.read for name, switch in _SWITCHES.items() if name not in _COVERED)]
_ORDER = {name: place for place, name in enumerate(_SWITCHES)}
THREADS = ("numba_threads", "threads")


def threads(count: int) -> dict[str, Any]:
    return dict.fromkeys(THREADS, count)


def read(names: Iterable[str] | None = None) -> dict[str, Any]:
    return {name: _read(_SWITCHES[name].read) for name in (_SWITCHES if names is None else names)}


def stamp() -> list[Any]:
    """Changes whenever a switch does. It is taken after each turn, so it is quicker than `read`."""
    try:
        return list(map(operator.call, _WATCHED))
    except (AttributeError, RuntimeError):
        return list(map(_read, _WATCHED))


def of_kernels() -> dict[str, Any]:
    """Those that choose the kernels that torch's operators run."""
    values = read(["matmul_precision", *_ATTRIBUTES.split(), "flush_subnormals"])
    return {name: value for name, value in values.items() if value != _UNKNOWN}


def write(values: dict[str, Any]) -> None:
    for name in sorted(values.keys() & _ORDER.keys(), key=_ORDER.__getitem__):
        if values[name] != _UNKNOWN and _read(_SWITCHES[name].read) != values[name]:
            _SWITCHES[name].write(values[name])


@contextlib.contextmanager
def changed(values: dict[str, Any]) -> Iterator[None]:
    """Afterwards every switch is as it was."""
    for name in values.keys() - _SWITCHES.keys():
        raise unknown("switch", name, _SWITCHES)
    before = read()
    try:
        write(values)
        yield
    finally:
        write(before)


def _read(reader: Callable[[], Any]) -> Any:
    try:
        return reader()
    except (AttributeError, RuntimeError):  # torch refuses to read an older switch once a newer one is used
        return _UNKNOWN
