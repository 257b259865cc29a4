"""The public functions and configs, and their argument checks."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ops.backend.runtime.checks import integer, real
from ops.backend.runtime.torch_private import parameters_of
from ops.sparsity import matrix
from ops.sparsity.linear import block, semi, walk
from ops.sparsity.linear.formats import FORMATS, fallback
from ops.sparsity.linear.stored import Unconvertible
from ops.sparsity.linear.walk import Filter
from ops.sparsity.linear.weight import SparseWeight

Handler = TypeVar("Handler", bound=Callable[[Any, Any], nn.Module])

_handlers: dict[type, Callable[[Any, Any], nn.Module]] = {}


@dataclass(frozen=True)
class SemiSparseWeightConfig:
    """Compresses a weight that is already 2:4."""


@dataclass(frozen=True)
class BlockSparseWeightConfig:
    """Keeps the square blocks that are not all zeros."""

    blocksize: int = 64

    def __post_init__(self) -> None:
        integer("blocksize", self.blocksize, 1)


@dataclass(frozen=True)
class Int8SemiSparseConfig:
    """Prunes to 2:4, and quantises each row of the weight, and of every input, to 8 bits."""


@dataclass(frozen=True)
class Int4SemiSparseConfig:
    """Prunes to 2:4, and quantises each `group_size` inputs of a weight's row to 4 bits."""

    group_size: int = 128

    def __post_init__(self) -> None:
        if integer("group_size", self.group_size, 4) % 4:
            raise ValueError(f"group_size must be a multiple of 4, not {self.group_size}")


semi_sparse_weight, block_sparse_weight = SemiSparseWeightConfig, BlockSparseWeightConfig


def register_sparsify_handler(config_type: type) -> Callable[[Handler], Handler]:
    """A decorator for a function of a module and a config, which returns what takes the module's place."""
    if not isinstance(config_type, type):
        raise TypeError(f"config_type must be a class, not a {type(config_type).__name__}")

    def register(handler: Handler) -> Handler:
        _handlers[config_type] = handler
        return handler

    return register


def sparsify_(model: nn.Module, config: object, filter_fn: Filter | None = None) -> nn.Module:
    """Converts, in place, each module for which `filter_fn(module, name)` holds, and returns the model.

    By default those are the linear layers that are still dense. After an error the model is as it was.
    """
    handler, found = _handler_of(config), walk.matches(model, filter_fn)
    converted: dict[nn.Module, nn.Module] = {}
    weights: dict[int, tuple[Any, SparseWeight]] = {}  # by the old one, which is kept so that its id lasts
    with walk.undone_on_failure(model):
        for match in found:
            if (module := match.module) not in converted:
                old = parameters_of(module).get("weight")
                with walk.naming(match):
                    converted[module] = result = handler(module, config)
                    if not isinstance(result, nn.Module):
                        raise TypeError(f"a handler must return a module, not {type(result).__name__}")
                if old is not None and isinstance(new := parameters_of(result).get("weight"), SparseWeight):
                    result.weight = weights.setdefault(id(old), (old, new))[1]  # tied layers stay tied
            if match.parent is not None:
                setattr(match.parent, match.name.rpartition(".")[2], converted[module])
        if message := _warning([new for _, new in weights.values()]):
            warnings.warn(message, stacklevel=2)
    return converted.get(model, model)


def apply_fake_sparsity(model: nn.Module, filter_fn: Filter | None = None) -> None:
    """Zeroes, in place, the smaller two of each four weights in a row. A tie keeps the lower index."""
    for weight in _dense_weights(model, filter_fn):
        weight.copy_(matrix.masked(matrix.pattern_of(weight, semi.LARGEST_IN_ROWS), weight))


def prune_blocks_(
    model: nn.Module, sparsity: float = 0.8, blocksize: int = 64, filter_fn: Filter | None = None
) -> None:
    """Zeroes, in place, that share of each layer's blocks, by their norms. A tie keeps the lower index."""
    if not 0 <= real("sparsity", sparsity) <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, not {sparsity}")
    size = integer("blocksize", blocksize, 1)
    for weight in _dense_weights(model, filter_fn):
        norms = torch.linalg.vector_norm(block.blocks_of(weight, size), dim=(2, 3), dtype=torch.float32)
        ranks = norms.flatten().argsort(descending=True, stable=True).argsort().view_as(norms)
        empty = ranks >= norms.numel() - round(sparsity * norms.numel())
        rows, cols = (torch.arange(side, device=weight.device) // size for side in weight.shape)
        weight.masked_fill_(empty[rows][:, cols], 0)


def _warning(weights: list[SparseWeight]) -> str | None:
    if any(weight.dtype == torch.float32 and weight.kind != "block" for weight in weights):
        return (
            "this model is float32, so its 2:4 layers run as dense ones: "
            "sparse tensor cores need half or bfloat16"
        )
    fallbacks = (fallback(weight.stored) for weight in weights if weight.is_cuda)
    return next((f"this model has a layer that will be slow: {one}" for one in fallbacks if one), None)


def _handler_of(config: object) -> Callable[[Any, Any], nn.Module]:
    if isinstance(config, type):
        raise TypeError(f"config must be an instance, not a class: write {config.__name__}()")
    for kind in type(config).__mro__:
        if kind in _handlers:
            return _handlers[kind]
    known = ", ".join(kind.__name__ for kind in _handlers)
    raise TypeError(f"config is a {type(config).__name__}, but the types with a handler are {known}")


def _dense_weights(model: nn.Module, filter_fn: Filter | None) -> list[Tensor]:
    """All are checked before any is changed."""
    weights = []
    for match in walk.matches(model, filter_fn):
        with walk.naming(match):
            if isinstance(weight := _weight_of(match.module), SparseWeight):
                raise Unconvertible("it has already been converted")
            weights.append(weight.detach())
    return weights


def _weight_of(module: nn.Module) -> Tensor:
    if not isinstance(module, nn.Linear):
        raise Unconvertible(f"it is a {type(module).__name__}, not an nn.Linear: narrow filter_fn")
    if (weight := parameters_of(module).get("weight")) is None:
        raise Unconvertible("its weight is computed at each call: remove its parametrisation or pruning hook")
    if nn.parameter.is_lazy(weight) or weight.is_meta:
        raise Unconvertible("its weight has no values yet")
    if weight.dtype not in matrix.DTYPES:
        raise Unconvertible(f"its weight is {weight.dtype}, not half, bfloat16 or float")
    if type(weight) not in (nn.Parameter, SparseWeight) or weight.layout is not torch.strided:
        raise Unconvertible(
            f"its weight is a {type(weight).__name__} in {weight.layout}, not a plain parameter"
        )
    return weight


def _convert(kind: str, field: str | None, module: nn.Module, config: object) -> nn.Module:
    stored = FORMATS[kind].store(
        _weight_of(module).detach().to_dense(), int(getattr(config, field)) if field else 0
    )
    module.weight = nn.Parameter(SparseWeight(stored), requires_grad=False)
    # Holding the module itself would make a cycle, and its weights would outlive `del model`.
    plain = type(module).extra_repr(module)
    vars(module)["extra_repr"] = functools.partial(_describe, plain, parameters_of(module))
    return module


def _describe(plain: str, parameters: Mapping[str, Any]) -> str:
    weight = parameters.get("weight")
    return f"{plain}, weight={weight.description}" if isinstance(weight, SparseWeight) else plain


for _config, _kind, _field in (
    (SemiSparseWeightConfig, "semi", None),
    (BlockSparseWeightConfig, "block", "blocksize"),
    (Int8SemiSparseConfig, "int8", None),
    (Int4SemiSparseConfig, "int4", "group_size"),
):
    register_sparsify_handler(_config)(functools.partial(_convert, _kind, _field))
