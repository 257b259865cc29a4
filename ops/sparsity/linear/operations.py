"""The operations that a `SparseWeight` supports."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from ops.backend.runtime.graphs import as_a_view_of, concatenated, is_traced
from ops.backend.runtime.torch_private import TO_COPY, in_forward_ad
from ops.sparsity.linear import formats, repeats, walk
from ops.sparsity.linear.formats import FORMATS, QUANTIZED
from ops.sparsity.linear.registered import sparse_linear
from ops.sparsity.linear.weight import FUNCTIONS, OPERATORS, SparseWeight, check_sizes
from ops.sparsity.matrix import DTYPES

aten = torch.ops.aten
_PLAIN = Tensor, torch.nn.Parameter, type(None)  # a subclass may have no memory of its own


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, SparseWeight) or weight.is_transposed:
        raise NotImplementedError("a converted weight serves only as `linear`'s weight: use its .to_dense()")
    return _product(input, weight, bias)


def _addmm(bias: Tensor, input: Tensor, weight: Tensor, **factors: Any) -> Tensor:
    """As transformers' `Conv1D` calls it."""
    if not (isinstance(weight, SparseWeight) and weight.is_transposed) or {*factors.values()} - {1}:
        raise NotImplementedError(
            "a converted weight serves only its own layer's product: use its .to_dense()"
        )
    return _product(input, weight, bias)


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    """Some models write a layer's product as `x @ weight.T`, or as `weight @ x`."""
    if not isinstance(input, SparseWeight):
        return _linear(input, other.t())
    return _linear(other, input) if other.ndim == 1 else _linear(other.mT, input).mT


def _product(input: Tensor, weight: SparseWeight, bias: Tensor | None) -> Tensor:
    if (result := repeats.repeated(input, weight, bias)) is not None:
        return result
    if input.is_nested and input.layout is torch.strided:
        return on_nested_rows(lambda rows: _product(rows, weight, bias), input)
    stored, device = weight.stored, input.device
    (outputs, inputs), dtype = stored.shape, stored.dtype
    if not input.is_meta and torch.is_autocast_enabled(device.type):  # the weight keeps its dtype
        with torch.autocast(device.type, enabled=False):
            result = _product(input.to(dtype), weight, None if bias is None else bias.to(dtype))
        return result.to(torch.get_autocast_dtype(device.type))
    if input.shape[-1:] != (inputs,):
        raise ValueError(
            f"the layer takes {inputs} features, but the input has the shape {list(input.shape)}"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"the layer gives {outputs} features, but the bias has the shape {list(bias.shape)}")
    weight_device = stored.parts[0].device  # after `map_location="cuda"`, the weight's own may have no index
    for name, given in (("input", input), ("bias", bias)):
        if given is not None and (given.dtype != dtype or given.device != weight_device):
            raise ValueError(
                f"the layer is {dtype} on {weight_device}, but the {name} is {given.dtype} on {given.device}"
            )
    x = input if input.ndim == 2 else input.flatten(0, -2) if input.ndim > 2 else input[None]
    recorded = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    if in_forward_ad() and any(map(_has_tangent, (x, bias))):
        raise NotImplementedError("a converted layer has no forward-mode derivative")
    if recorded or is_traced(x) or type(x) not in _PLAIN or type(bias) not in _PLAIN:
        result = sparse_linear(x, bias, list(stored.parts), stored.kind, outputs, stored.size)
    else:
        result = formats.linear(x, stored, bias)
        repeats.remember(input, weight, stored, bias)
    return result if input.ndim == 2 else result.view(*input.shape[:-1], outputs)


def on_nested_rows(layer: Callable[[Tensor], Tensor], nested: Tensor) -> Tensor:
    """For what `nn.TransformerEncoder` makes of a padded batch."""
    rows = nested.unbind()
    pieces = layer(concatenated(rows)).split([len(one) for one in rows])
    return torch.nested.as_nested_tensor([piece.contiguous() for piece in pieces])


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def _alias(weight: SparseWeight, flips: bool = False) -> SparseWeight:
    with as_a_view_of(weight):
        return SparseWeight(weight.stored, is_transposed=weight.is_transposed != flips)


def _copy(weight: SparseWeight, dtype: Any = None, device: Any = None, **layout: Any) -> SparseWeight:
    formats.validate_loaded(weight.stored)
    parts = tuple(part.to(device, copy=True) for part in weight.stored.parts)
    stored = weight.stored._replace(parts=parts)
    if dtype in (None, stored.dtype):
        return weight.like(stored)
    if dtype not in DTYPES:
        raise TypeError(f"a converted weight must be half, bfloat16 or float, not {dtype}")
    if (kind := FORMATS[stored.kind]) is QUANTIZED:
        return weight.like(stored._replace(dtype=dtype))
    return weight.like(kind.store(kind.dense(stored).to(dtype), stored.size))


def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """As `load_state_dict` does. A weight of another form is converted."""
    if isinstance(source, SparseWeight):
        check_sizes(source)
        FORMATS[source.kind].check(source.stored)
    if not isinstance(target, SparseWeight):
        return _untied(target).copy_(source.to_dense())
    if source.shape != target.shape:
        raise ValueError(f"the weight has the shape {list(target.shape)}, not {list(source.shape)}")
    form = (source.description, source.is_transposed) if isinstance(source, SparseWeight) else None
    if isinstance(source, SparseWeight) and form == (target.description, target.is_transposed):
        stored = _copy(source, target.dtype, target.device).stored
    else:
        stored = target.stored_from(source.to_dense().detach().to(target.device, target.dtype))
    for old, new in zip(target.stored.parts, stored.parts, strict=True):
        # In place, so that graphs and aliases follow. Only the number of blocks can differ.
        if old.shape == new.shape:
            old.copy_(new)
        else:
            old.set_(new)  # type: ignore[call-overload]
    return target


def _untied(target: Tensor) -> Tensor:
    """A linear layer that is loading a converted weight gets one of its own, if it shares an embedding's."""
    model = _being_loaded()
    sharing = walk.users(model).get(walk.memory_of(target), {}) if model is not None else {}
    if all(map(walk.is_linear, sharing)):
        return target
    own = torch.nn.Parameter(torch.empty_like(target), target.requires_grad)
    for layer in filter(walk.is_linear, sharing):
        layer.weight = own
    return own


def _being_loaded() -> torch.nn.Module | None:
    """torch tells a tensor nothing of the module that is loading it, so the stack is asked."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    model: torch.nn.Module | None = frame.f_locals["self"] if frame else None
    return model


def _set_data(weight: SparseWeight, data: Tensor) -> None:
    """A dense tensor is converted. torch by itself would take the new dtype, and leave the old parts."""
    if not isinstance(data, SparseWeight):
        if data.ndim != 2 or data.dtype not in DTYPES:
            raise ValueError("a converted weight's data must be a matrix of half, bfloat16 or float")
        data = weight.like(weight.stored_from(data.detach()))
    _DATA.__set__(weight, data)
    for name in FORMATS[weight.kind].parts if data is not weight else ():
        delattr(weight, name)
    SparseWeight.__init__(weight, data.stored, is_transposed=data.is_transposed)


def _stay_frozen(weight: SparseWeight, requires_grad: bool = True) -> SparseWeight:
    """`load_state_dict(assign=True)` calls this, and nothing else, before the weight is a layer's."""
    if _being_loaded() is not None and not weight.is_meta:
        check_sizes(weight)
        FORMATS[weight.kind].check(weight.stored)
    elif requires_grad:
        warnings.warn("a converted weight stays frozen: it gets no gradient", stacklevel=3)
    return weight


def _attention(*args: Any, **kwargs: Any) -> Any:
    """It multiplies by its output projection's weight where no subclass is asked."""
    dense = (one.to_dense() if isinstance(one, SparseWeight) else one for one in args)
    return functional.multi_head_attention_forward(*dense, **kwargs)  # type: ignore[arg-type]


_DATA, _REQUIRES_GRAD = (inspect.getattr_static(Tensor, name) for name in ("data", "requires_grad"))
FUNCTIONS |= {
    functional.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), _matmul),
    functional.multi_head_attention_forward: _attention,
    _DATA.__set__: _set_data,
    _REQUIRES_GRAD.__set__: _stay_frozen,
    Tensor.requires_grad_: _stay_frozen,
}
OPERATORS |= {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: functools.partial(_alias, flips=True),
    aten.transpose.int: lambda weight, a, b: _alias(weight, a % 2 != b % 2),
    aten.permute.default: lambda weight, dims: _alias(weight, dims[0] % 2 == 1),
    aten.clone.default: _copy,
    TO_COPY: _copy,
    aten.copy_.default: _copy_into,
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
}
