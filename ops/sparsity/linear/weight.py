"""The tensor that stands for a converted layer's weight."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ops.sparsity.linear import block
from ops.sparsity.linear.formats import FORMATS, QUANTIZED
from ops.sparsity.linear.registered import sparse_linear
from ops.sparsity.linear.stored import Stored, damaged
from ops.sparsity.matrix import DTYPES

aten = torch.ops.aten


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The kernels trust the parts' sizes. Their values may not have been read from the file yet."""
        vars(self).update(state)
        _check_sizes(self)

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

    def share_memory_(self) -> "SparseWeight":
        for part in self.stored.parts:
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.stored.parts)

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
            return _FUNCTIONS.get(func, func)(*args, **kwargs or {})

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


def _check_sizes(weight: SparseWeight) -> None:
    kind, run = getattr(weight, "kind", ""), getattr(weight, "run", None)
    sized = isinstance(run, int) and (run > 0 if kind in ("block", "int4") else run == 0)
    if kind not in FORMATS or not sized or weight.ndim != 2 or weight.dtype not in DTYPES:
        raise damaged(f"no form is {kind!r} of size {run}, in {weight.ndim} dimensions of {weight.dtype}")
    form, stored = FORMATS[kind], weight.stored
    device = stored.parts[0].device
    for name, part, (shape, dtype) in zip(form.parts, stored.parts, form.plan(stored), strict=True):
        if (part.shape, part.dtype, part.device) != (shape, dtype, device) or not part.is_contiguous():
            raise damaged(f"its {name} must be a contiguous {list(shape)} of {dtype} on {device}")


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, SparseWeight):
        raise NotImplementedError("a converted weight serves only as `linear`'s weight: use its .to_dense()")
    if input.is_nested and input.layout is torch.strided:  # as nn.TransformerEncoder makes of a padded batch
        rows = input.unbind()
        pieces = _linear(torch.cat(rows), weight, bias).split([len(one) for one in rows])
        return torch.nested.as_nested_tensor([piece.contiguous() for piece in pieces])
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
    home = stored.parts[0].device  # after `map_location="cuda"`, the weight's own may have no index
    for name, given in (("input", input), ("bias", bias)):
        if given is not None and (given.dtype != dtype or given.device != home):
            raise ValueError(
                f"the layer is {dtype} on {home}, but the {name} is {given.dtype} on {given.device}"
            )
    x = input if input.ndim == 2 else input.flatten(0, -2) if input.ndim > 2 else input[None]
    recorded = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    if recorded or is_compiling() or torch._C._is_tracing():
        result = sparse_linear(x, bias, list(stored.parts), stored.kind, outputs, stored.size)
    else:
        result = FORMATS[stored.kind].linear(x.resolve_neg(), stored, bias)
    return result if input.ndim == 2 else result.view(*input.shape[:-1], outputs)


def _alias(weight: SparseWeight) -> SparseWeight:
    if torch.is_inference_mode_enabled() and not weight.is_inference():
        with torch.inference_mode(False):  # a view shares its base's version counter
            return SparseWeight(weight.stored)
    return SparseWeight(weight.stored)


def _copy(weight: SparseWeight, dtype: Any = None, device: Any = None, **layout: Any) -> SparseWeight:
    parts = tuple(part.to(device, copy=True) for part in weight.stored.parts)
    stored = weight.stored._replace(parts=parts)
    if dtype in (None, stored.dtype):
        return SparseWeight(stored)
    if dtype not in DTYPES:
        raise TypeError(f"a converted weight must be half, bfloat16 or float, not {dtype}")
    if (kind := FORMATS[stored.kind]) is QUANTIZED:
        return SparseWeight(stored._replace(dtype=dtype))
    return SparseWeight(kind.store(kind.dense(stored).to(dtype), stored.size))


def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """As `load_state_dict` does. A weight of another form is converted."""
    if isinstance(source, SparseWeight):
        _check_sizes(source)
        if source.kind == "block":
            block.check_indices(source.stored)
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
        if old.shape == new.shape:
            old.copy_(new)
        else:
            old.set_(new)  # type: ignore[call-overload]
    return target


def _set_data(weight: SparseWeight, data: Tensor) -> None:
    """A dense tensor is converted. torch by itself would take the new dtype, and leave the old parts."""
    if not isinstance(data, SparseWeight):
        if data.ndim != 2 or data.dtype not in DTYPES:
            raise ValueError("a converted weight's data must be a matrix of half, bfloat16 or float")
        data = SparseWeight(FORMATS[weight.kind].store(data.detach(), weight.run))
    _DATA.__set__(weight, data)
    for name in FORMATS[weight.kind].parts if data is not weight else ():
        delattr(weight, name)
    SparseWeight.__init__(weight, data.stored)


def _stay_frozen(weight: SparseWeight, requires_grad: bool = True) -> SparseWeight:
    if requires_grad:
        warnings.warn("a converted weight stays frozen: it gets no gradient", stacklevel=3)
    return weight


def _attention(*args: Any, **kwargs: Any) -> Any:
    """It multiplies by its output projection's weight where no subclass is asked."""
    dense = (one.to_dense() if isinstance(one, SparseWeight) else one for one in args)
    return functional.multi_head_attention_forward(*dense, **kwargs)  # type: ignore[arg-type]


_DATA, _REQUIRES_GRAD = (vars(torch._C.TensorBase)[name] for name in ("data", "requires_grad"))
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.multi_head_attention_forward: _attention,
    _DATA.__set__: _set_data,
    _REQUIRES_GRAD.__set__: _stay_frozen,
    Tensor.requires_grad_: _stay_frozen,
}
_OPERATORS: dict[Any, Callable[..., Tensor]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.copy_.default: _copy_into,
    aten.linear.default: _linear,
}
