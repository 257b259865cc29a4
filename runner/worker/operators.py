"""What is known of torch's operators: which run a kernel, and the bytes and FLOPs that a call needs."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.worker import torch_private
from runner.worker.arguments import tensor_bytes

# Besides views, these only allocate or label memory.
_WITHOUT_KERNEL = (
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
    "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "record_stream", "is_same_size",
    "is_pinned", "_has_compatible_shallow_copy_type",
)  # fmt: skip
# These do not read the values of their first argument. Nor do `new_*` and `*_like`.
_WRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_")
# These read from their first argument as much as they return,
_GATHERING = ("embedding", "index", "index_select", "gather", "take", "nll_loss_forward")
# and these a row of it for each index.
_POOLING = ("_embedding_bag", "_embedding_bag_forward_only")


class Cost(NamedTuple):
    bytes: float = 0
    flops: float = 0  # of matrix products, convolutions and attention


def has_kernel(operator: Any) -> bool:
    if not torch_private.schema(operator):
        return True
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not (is_view or operator.namespace in ("prim", "profiler") or _name(operator) in _WITHOUT_KERNEL)


def reads_first_argument(operator: Any) -> bool:
    name = _name(operator)
    return not (name in _WRITING or name.startswith("new_") or name.endswith("_like"))


def cost(operator: Any, args: Any, kwargs: Any, result: Any) -> Cost:
    """Each tensor is read or written once."""
    name, schema = _name(operator), torch_private.schema(operator)
    named = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs if schema else {}
    first, written = tensor_bytes(args[:1]) * reads_first_argument(operator), tensor_bytes(result)
    if name in _GATHERING:
        first = min(first, written)
    elif name in _POOLING:
        first = min(first, first // max(len(args[0]), 1) * args[1].numel())
    elif result is None and schema and schema.is_mutable:
        written = first
    others = tensor_bytes([args[1:], [value for value in kwargs.values() if value is not result]])
    with contextlib.suppress(RuntimeError):  # a nested tensor has no shape
        return Cost(first + others + written, _flops(name, named, result))
    return Cost(first + others + written)


def cost_of(work: Callable[[], Any]) -> Cost:
    """The sum over the operators that `work` calls."""
    costs = [Cost()]

    def count(operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if has_kernel(operator):
            costs.append(cost(operator, args, kwargs, result))
        return result

    with torch_private.without_compiling(), torch_private.every_operator(count):
        work()
    return Cost(*map(sum, zip(*costs, strict=True)))


def _name(operator: Any) -> str:
    """Of one of torch's own."""
    return str(operator.__name__).partition(".")[0] if operator.namespace == "aten" else ""


def _flops(name: str, named: dict[str, Any], result: Any) -> float:
    """torch's own counter multiplies a grouped convolution's backward pass by its groups, and lacks some."""
    if name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_int_mm", "_scaled_mm"):
        left = next(named[key] for key in ("mat1", "batch1", "mat", "self") if key in named)
        return 2.0 * int(result.numel() * left.shape[-1])
    if name in ("convolution", "convolution_backward"):
        spread: Tensor = named["input"] if named["transposed"] else named.get("grad_output", result)
        passes: int = sum(named.get("output_mask", [True])[:2])
        return 2.0 * passes * spread.numel() * math.prod(named["weight"].shape[1:])
    if name.startswith("_scaled_dot_product") and "query" in named:
        query, key, value = (named[part].shape for part in ("query", "key", "value"))
        forward = 2.0 * int(math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))
        return forward * (2.5 if "backward" in name else 1) / (2 if named.get("is_causal") else 1)
    return 0
