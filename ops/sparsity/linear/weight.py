"""The tensor that stands for a converted layer's weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ops.sparsity.linear import block, quantized, semi
from ops.sparsity.linear.stored import Stored
from ops.sparsity.matrix import DTYPES

aten = torch.ops.aten


class Format(NamedTuple):
    store: Callable[[Tensor, int], Stored]
    dense: Callable[[Stored], Tensor]
    linear: Callable[[Tensor, Stored, Tensor | None], Tensor]
    fallback: Callable[[torch.device, torch.dtype], str | None]  # what it does instead of a sparse product
    parts: tuple[str, ...]


_QUANTIZED = Format(
    quantized.store, quantized.dense, quantized.linear, quantized.fallback, ("codes", "positions", "scales")
)
FORMATS = {
    "semi": Format(semi.store, semi.dense, semi.linear, semi.fallback, ("compressed",)),
    "block": Format(block.store, block.dense, block.linear, block.fallback, ("blocks", "starts", "columns")),
    "int8": _QUANTIZED,
    "int4": _QUANTIZED,
}


class SparseWeight(Tensor):
    """It has the dense weight's shape and dtype, and serves `linear`. It is frozen."""

    kind: str
    run: int  # `Stored.size`

    @staticmethod
    def __new__(cls, stored: Stored) -> "SparseWeight":
        return Tensor._make_wrapper_subclass(
            cls, stored.shape, dtype=stored.dtype, device=stored.parts[0].device
        )

    def __init__(self, stored: Stored) -> None:
        self.kind, self.run = stored.kind, stored.size
        for name, part in zip(FORMATS[stored.kind].parts, stored.parts, strict=True):
            setattr(self, name, part)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SparseWeight({self.description}, shape={list(self.shape)}, dtype={self.dtype})"

    @property
    def description(self) -> str:
        words = {
            "semi": "2:4",
            "block": "blocks of {0}x{0}",
            "int8": "2:4 int8",
            "int4": "2:4 int4 in groups of {0}",
        }
        return words[self.kind].format(self.run)

    @property
    def stored(self) -> Stored:
        (rows, cols), parts = self.shape, tuple(getattr(self, name) for name in FORMATS[self.kind].parts)
        return Stored(self.kind, (rows, cols), self.dtype, self.run, parts)

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self.stored.parts)

    def to_dense(self) -> Tensor:  # type: ignore[override]
        return FORMATS[self.kind].dense(self.stored)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(FORMATS[self.kind].parts), (self.kind, self.dtype, self.run)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], rest: Any, shape: Any, strides: Any) -> "SparseWeight":
        kind, dtype, size = rest
        return SparseWeight(
            Stored(kind, shape, dtype, size, tuple(parts[name] for name in FORMATS[kind].parts))
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (_linear if func is functional.linear else func)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _OPERATORS:
            return _OPERATORS[func](*args, **kwargs or {})
        # Inference mode skips the step that takes composite operators apart.
        if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return result
        raise NotImplementedError(
            f"a converted weight serves only `linear`, not {func}: use its .to_dense(), or leave the "
            "layer out with filter_fn"
        )


torch.serialization.add_safe_globals([SparseWeight])


def _linear(input: Tensor, weight: SparseWeight, bias: Tensor | None = None) -> Tensor:
    stored, device = weight.stored, input.device
    (outputs, inputs), dtype = stored.shape, stored.dtype
    if torch.is_autocast_enabled(device.type):  # the weight keeps its dtype
        with torch.autocast(device.type, enabled=False):
            result = _linear(input.to(dtype), weight, None if bias is None else bias.to(dtype))
        return result.to(torch.get_autocast_dtype(device.type))
    if input.shape[-1:] != (inputs,):
        raise ValueError(
            f"the layer takes {inputs} features, but the input has the shape {list(input.shape)}"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"the layer gives {outputs} features, but the bias has the shape {list(bias.shape)}")
    for name, given in (("input", input), ("bias", bias)):
        if given is not None and (given.dtype != dtype or given.device != weight.device):
            raise ValueError(
                f"the layer is {dtype} on {weight.device}, but the {name} is {given.dtype} on {given.device}"
            )
    x = input if input.ndim == 2 else input.flatten(0, -2) if input.ndim > 2 else input[None]
    recorded = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    if recorded or is_compiling():
        result = _as_operator(x, bias, list(stored.parts), stored.kind, outputs, stored.size)
    else:
        result = FORMATS[stored.kind].linear(x.resolve_neg(), stored, bias)
    return result if input.ndim == 2 else result.view(*input.shape[:-1], outputs)


@torch.library.custom_op("opsweep::sparse_linear", mutates_args=())
def _as_operator(
    x: Tensor, bias: Tensor | None, parts: list[Tensor], kind: str, outputs: int, size: int
) -> Tensor:
    stored = Stored(kind, (outputs, x.shape[1]), x.dtype, size, tuple(parts))
    return FORMATS[kind].linear(x, stored, bias).contiguous()


@torch.library.custom_op("opsweep::sparse_weight_to_dense", mutates_args=())
def _dense(like: Tensor, parts: list[Tensor], kind: str, inputs: int, size: int) -> Tensor:
    return (
        FORMATS[kind]
        .dense(Stored(kind, (like.shape[1], inputs), like.dtype, size, tuple(parts)))
        .contiguous()
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, parts, kind, _, size = inputs
    ctx.save_for_backward(*parts)
    ctx.rest, ctx.needed = (
        (kind, x.shape[1], size),
        (x.requires_grad, bias is not None and bias.requires_grad),
    )


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """The rounding of int8 inputs counts as the identity."""
    parts, (for_x, for_bias) = list(ctx.saved_tensors), ctx.needed
    of_x = gradient @ _dense(gradient.detach(), parts, *ctx.rest) if for_x else None
    return of_x, gradient.sum(0) if for_bias else None, [None] * len(parts), None, None, None


_as_operator.register_fake(lambda x, bias, parts, kind, outputs, size: x.new_empty(x.shape[0], outputs))
_as_operator.register_autograd(_backward, setup_context=_remember)
_dense.register_fake(lambda like, parts, kind, inputs, size: like.new_empty(like.shape[1], inputs))


def _each_part(weight: SparseWeight, function: Callable[[Tensor], Tensor]) -> SparseWeight:
    return SparseWeight(weight.stored._replace(parts=tuple(map(function, weight.stored.parts))))


def _copy(weight: SparseWeight, dtype: Any = None, device: Any = None, **layout: Any) -> SparseWeight:
    stored = _each_part(weight, lambda part: part.to(device, copy=True)).stored
    if dtype in (None, stored.dtype):
        return SparseWeight(stored)
    if dtype not in DTYPES:
        raise TypeError(f"a converted weight must be half, bfloat16 or float, not {dtype}")
    if (kind := FORMATS[stored.kind]) is _QUANTIZED:
        return SparseWeight(stored._replace(dtype=dtype))
    return SparseWeight(kind.store(kind.dense(stored).to(dtype), stored.size))


def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """As `load_state_dict` does. A weight of another form is converted."""
    if not isinstance(target, SparseWeight):
        return target.copy_(source.to_dense())
    if source.shape != target.shape:
        raise ValueError(f"the weight has the shape {list(target.shape)}, not {list(source.shape)}")
    kind = FORMATS[target.kind]
    if isinstance(source, SparseWeight) and source.description == target.description:
        stored = _copy(source, target.dtype, target.device).stored
    else:
        stored = kind.store(source.to_dense().detach().to(target.device, target.dtype), target.run)
    for old, new in zip(target.stored.parts, stored.parts, strict=True):
        # In place, so that graphs and aliases follow. Only the number of blocks can differ.
        (old if old.shape == new.shape else old.resize_(new.shape)).copy_(new)
    return target


_OPERATORS: dict[Any, Callable[..., Tensor]] = {
    aten.detach.default: lambda weight: _each_part(weight, lambda part: part),
    aten.alias.default: lambda weight: _each_part(weight, lambda part: part),
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.copy_.default: _copy_into,
    aten.linear.default: _linear,
}
