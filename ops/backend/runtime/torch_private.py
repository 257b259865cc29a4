"""Every private name of torch that `ops` uses, and what stands in for it in a torch that lacks it.

The choice is made once, at import. Where torch has the name, most of these are torch's own objects, so a
call pays nothing for this module.
"""

import contextlib
import functools
import pkgutil
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Self, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils.module_tracker import ModuleTracker

Allocator: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
# For each tensor, its sizes. None admits any size.
Sizes: TypeAlias = Sequence[Sequence[int | None]]

tree_flatten, tree_leaves, tree_map = _pytree.tree_flatten, _pytree.tree_leaves, _pytree.tree_map
tree_unflatten = _pytree.tree_unflatten

# The autograd node that stores a leaf's gradient.
ACCUMULATE_GRAD = "torch::autograd::AccumulateGrad"


def _find(path: str) -> Any:
    """What `module:attribute` names, or None."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


current_gpu: Callable[[], int] = _find("torch:_C._cuda_getDevice") or torch.cuda.current_device
# The driver's handle of a GPU's current stream.
current_stream: Callable[[int], int] = _find("torch:_C._cuda_getCurrentRawStream") or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)


def _allocator(kind: str) -> Allocator:
    return _find(f"torch:_C._dynamo.guards._empty_strided_{kind}") or (
        lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=kind)
    )


# `torch.empty_strided(size, stride, dtype)` at half the cost, on the current device of each type.
EMPTY_STRIDED: Mapping[str, Allocator] = {kind: _allocator(kind) for kind in ("cpu", "cuda")}

_TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards")


def tensor_guard(tensors: Sequence[Tensor], sizes: Sizes) -> Callable[..., bool]:
    """A test of whether its arguments are like `tensors` in all but their values and their open sizes."""
    if _TensorGuards is None:
        return functools.partial(_are_alike, list(map(_description, tensors, sizes)), sizes)
    strides = [list(tensor.stride()) for tensor in tensors]
    guard = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return cast(Callable[..., bool], guard.check)


def _are_alike(descriptions: list[object], sizes: Sizes, *tensors: Tensor) -> bool:
    return list(map(_description, tensors, sizes)) == descriptions


def _description(tensor: Tensor, sizes: Sequence[int | None]) -> object:
    if tensor.layout is not torch.strided:
        return None
    shape = [size for size, fixed in zip(tensor.shape, sizes, strict=False) if fixed is not None]
    flags = tensor.requires_grad, tensor.is_neg()
    return type(tensor), tensor.dtype, tensor.device, flags, shape, tensor.stride()


class _TracedByName:
    """Knows the types of a trace's tensors wherever torch defines them."""

    def __contains__(self, kind: Any) -> bool:
        return kind.__name__ in ("FakeTensor", "FunctionalTensor")


_FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor")
_FunctionalTensor = _find("torch._subclasses.functional_tensor:FunctionalTensor")
# The types of the tensors of a trace, which have no memory.
TRACED: Container[type] = (
    frozenset({_FakeTensor, _FunctionalTensor}) if _FakeTensor and _FunctionalTensor else _TracedByName()
)


def same_tensor(a: Any, b: Any) -> bool:
    """Whether a graph made both of one tensor: it wraps an input anew for each argument that holds it."""
    wrapped = hasattr(a, "from_functional") and hasattr(b, "from_functional")
    return wrapped and a.from_functional() is b.from_functional()


def graph_break(message: str) -> None:
    """Says why the code that follows leaves the graph. The compiler loads late, so it is looked up late."""
    if hasattr(torch, "_dynamo") and hasattr(torch._dynamo, "graph_break"):
        torch._dynamo.graph_break(msg=message)


is_jit_tracing: Callable[[], bool] = _find("torch:_C._is_tracing") or torch.jit.is_tracing  # type: ignore[attr-defined]
# With no way to count them, callers must act as if a mode were active.
count_dispatch_modes: Callable[[], int] = _find("torch:_C._len_torch_dispatch_stack") or (lambda: 1)


def _has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except NotImplementedError:
        return False
    return True


# A tensor inside `vmap` or another of `torch.func`'s transforms has none.
has_storage: Callable[[Tensor], bool] = _find("torch:_C._has_storage") or _has_storage

if hasattr(forward_ad, "_current_level"):

    def in_forward_ad() -> bool:
        """Whether a tensor may have a tangent."""
        return forward_ad._current_level >= 0

else:

    def in_forward_ad() -> bool:
        """Outside a dual level, unpacking gives back the tensor itself."""
        tensor = torch.empty(0, device="cpu")
        return forward_ad.unpack_dual(tensor).primal is not tensor


def _any_backward_node() -> Any:
    """Takes every node for one that stores a gradient, which only makes more gradients dense."""
    return types.SimpleNamespace(name=lambda: ACCUMULATE_GRAD) if ModuleTracker().is_bw else None


# The node that autograd is running, or None outside a backward pass.
current_autograd_node: Callable[[], Any] = _find("torch:_C._current_autograd_node") or _any_backward_node


def only_accumulates(node: Any, leaf: Tensor) -> bool:
    """Whether this backward pass will add what `node` gets to `leaf.grad`, unseen by hooks and callers."""
    try:
        is_added = leaf.grad is not None and not leaf._backward_hooks
        return is_added and bool(torch._C._will_engine_execute_node(node))
    except (AttributeError, RuntimeError):  # the second is for `autograd.grad`
        return False


def gradient_shape(node: Any, slot: int) -> Sequence[int] | None:
    """Of a gradient that autograd's `node` takes, where that is known."""
    return node._input_metadata[slot].shape if hasattr(node, "_input_metadata") else None


def is_mutating(operator: Any) -> bool:
    schema = getattr(operator, "_schema", None)
    return bool(operator.overloadpacket.__name__.endswith("_") if schema is None else schema.is_mutable)


# A torch that lacks one of these operators never dispatches it.
TO_COPY = _find("torch:ops.aten._to_copy.default")
UNSAFE_VIEW = _find("torch:ops.aten._unsafe_view.default")


def _cannot_subclass(kind: type, *args: Any, **options: Any) -> Any:
    """No public call makes a tensor without storage, and one with storage cannot be copied or traced."""
    raise RuntimeError(f"a {kind.__name__} needs Tensor._make_wrapper_subclass, which this torch lacks")


# `(type, shape, strides=None, *, dtype, device)` to a tensor of that type with no values of its own.
make_wrapper_subclass: Callable[..., Any] = _find("torch:Tensor._make_wrapper_subclass") or _cannot_subclass

_WithoutSubclasses = _find("torch:_C.DisableTorchFunctionSubclass")


def torch_function(replacements: Mapping[Any, Callable[..., Any]]) -> Callable[..., Any]:
    """A `__torch_function__` that runs a function, or its replacement, without asking subclasses again."""

    def private(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _WithoutSubclasses():
            return replacements.get(func, func)(*args, **kwargs or {})

    def public(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Tensor.__torch_function__(replacements.get(func, func), (), args, kwargs)

    return private if _WithoutSubclasses else public


def version_of(tensor: Tensor) -> object:
    """It changes with each write that autograd would notice. Where torch has none, it never repeats."""
    try:
        return tensor._version
    except (AttributeError, RuntimeError):
        return object()


@functools.cache
def refuse_as_data_of_others() -> list[type]:
    """For the types in this list, `dense.data = one` raises. torch would leave `dense` without memory."""
    kinds: list[type] = []
    name = "_has_compatible_shallow_copy_type"

    def check(keys: Any, target: Tensor, source: Tensor) -> Any:
        if isinstance(source, tuple(kinds)) and not isinstance(target, type(source)):
            raise TypeError(
                f"a {type(source).__name__} cannot be another tensor's data: assign its .to_dense()"
            )
        return getattr(torch.ops.aten, name).default.redispatch(keys.remove(key), target, source)

    with contextlib.suppress(AttributeError, RuntimeError):
        # Only a call with a subclass, or under a mode, has this key, and it comes before all others.
        key = torch._C.DispatchKey.PythonTLSSnapshot
        _LIBRARY.impl(name, check, key.name, with_keyset=True)
    return kinds


_LIBRARY = torch.library.Library("aten", "IMPL")


def _cannot_compress(dense: Tensor) -> Tensor:
    raise RuntimeError("this torch cannot compress a matrix for it")


# Into cuSPARSELt's own layout.
cusparselt_compress: Callable[[Tensor], Tensor] = _find("torch:_cslt_compress") or _cannot_compress
# The product of two FP8 matrices, or None.
scaled_mm: Callable[..., Tensor] = _find("torch:_scaled_mm")


def parameters_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Its own, without its children's. Where torch allows, the table follows later changes."""
    with contextlib.suppress(AttributeError):
        return module._parameters
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, it has a shared child under each of its names."""
    with contextlib.suppress(AttributeError):
        return module._modules
    below = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in below if name and "." not in name}


def has_forward_hooks(module: nn.Module) -> bool:
    """Where that cannot be told, it may have."""
    return any(getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


def buffers_of(module: nn.Module) -> Mapping[str, Any]:
    """Reading a buffer as an attribute costs a microsecond."""
    try:
        return module._buffers
    except AttributeError:
        return dict(module.named_buffers(recurse=False, remove_duplicate=False))


class HookedModule(nn.Module):
    """A module with two hooks that torch offers only as private methods."""

    keeps_dtypes = False  # of its tensors, through `half` and the like

    def after_conversion(self) -> None:
        """Runs after `to`, `cuda`, `to_empty` and the like."""

    def why_not_loadable(self, state_dict: Mapping[str, Any], prefix: str) -> str | None:
        """A reason keeps `load_state_dict` from changing this module, and becomes its error."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            return new if (new := fn(tensor)).dtype == tensor.dtype else tensor.to(new.device)

        super()._apply(moved if self.keeps_dtypes else fn, recurse)
        self.after_conversion()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if reason := self.why_not_loadable(state_dict, prefix):
            errors = rest[-1]
            errors.append(reason)
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)
