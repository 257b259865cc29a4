"""The public functions, and their argument checks."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from ops.backend.runtime.checks import integer, real
from ops.backend.runtime.torch_private import parameters_of
from ops.sparsity import matrix
from ops.sparsity.linear import block, calibrated, configs, layers, semi, walk
from ops.sparsity.linear.formats import FORMATS, fallback
from ops.sparsity.linear.stored import Unconvertible
from ops.sparsity.linear.walk import Filter, Match
from ops.sparsity.linear.weight import SparseWeight

Handler = TypeVar("Handler", bound=Callable[[Any, Any], nn.Module])

_handlers: dict[type, Callable[[Any, Any], nn.Module]] = {}
_describe = layers.extra_repr  # the name under which a model that was pickled whole may hold it


def register_sparsify_handler(config_type: type) -> Callable[[Handler], Handler]:
    """A decorator for a function of a module and a config, which returns what takes the module's place."""
    if not isinstance(config_type, type):
        raise TypeError(f"config_type must be a class, not a {type(config_type).__name__}")

    def register(handler: Handler) -> Handler:
        _handlers[config_type] = handler
        return handler

    return register


def sparsify_(
    model: nn.Module,
    config: object,
    filter_fn: Filter | None = None,
    *,
    calibration: Iterable[object] | None = None,
    max_error: float | None = None,
    epochs: int = calibrated.EPOCHS,
) -> nn.Module:
    """Converts, in place, each module for which `filter_fn(module, name)` holds, and returns the model.

    By default those are the linear layers that are still dense and are not tied to an embedding.
    `summary(model)` shows what became of each. After an error the model is as it was.

    `calibration` has batches: each a tensor, or a tuple or a dict of the model's arguments. Layers are then
    pruned from their activations, and fitted to the dense model in `epochs` passes over the batches. One
    whose relative error would be over `max_error` stays dense.
    """
    handler, found = _handler_of(config), _matches(model, filter_fn)
    if calibration is None:
        if max_error is not None:
            raise ValueError("max_error needs calibration, since an error is measured on activations")
        result = _converted(model, found, handler, config)
    elif handler is not _convert:
        raise TypeError(
            f"calibration is for the built-in configs, and {type(config).__name__} has its own handler"
        )
    else:
        if max_error is not None and real("max_error", max_error) < 0:
            raise ValueError(f"max_error must be 0 or more, not {max_error}")
        calibrated.convert(
            result := model, found, config, calibration, max_error, integer("epochs", epochs, 0)
        )
    if message := _warning([layers.sparse_weight(match.module) for match in found]):
        warnings.warn(message, stacklevel=2)
    return result


def apply_fake_sparsity(model: nn.Module, filter_fn: Filter | None = None) -> None:
    """Zeroes, in place, the smaller two of each four weights in a row. A tie keeps the lower index."""
    for weight in _own_matrices(model, _matches(model, filter_fn)):
        weight.copy_(matrix.masked(matrix.pattern_of(weight, semi.LARGEST_IN_ROWS), weight))


def prune_blocks_(
    model: nn.Module, sparsity: float = 0.8, blocksize: int = 64, filter_fn: Filter | None = None
) -> None:
    """Zeroes, in place, that share of each layer's blocks, by their norms. A tie keeps the lower index."""
    config = configs.BlockSparseWeightConfig(blocksize, sparsity=real("sparsity", sparsity))
    for weight in _own_matrices(model, _matches(model, filter_fn)):
        weight.masked_fill_(~block.kept(weight, config.blocksize, config.sparsity), 0)


def _matches(model: nn.Module, filter_fn: Filter | None) -> list[Match]:
    if not (found := walk.matches(model, filter_fn)):
        cause = "filter_fn chose none" if filter_fn else "it has no dense, untied nn.Linear or Conv1D"
        warnings.warn(f"no layer of this {type(model).__name__} was changed: {cause}", stacklevel=3)
    return found


def _converted(
    model: nn.Module, found: list[Match], handler: Callable[..., nn.Module], config: object
) -> nn.Module:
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
                if old is not None and (new := layers.sparse_weight(result)) is not None:
                    result.weight = weights.setdefault(id(old), (old, new))[1]  # tied layers stay tied
            if match.parent is not None:
                setattr(match.parent, match.name.rpartition(".")[2], converted[module])
    return converted.get(model, model)


def _warning(found: list[SparseWeight | None]) -> str | None:
    weights = [weight for weight in found if weight is not None]
    if any(weight.dtype.itemsize == 4 and weight.kind != "block" for weight in weights):
        return (
            "this model is float32, so on a GPU its 2:4 layers run as dense ones: "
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


def _own_matrices(model: nn.Module, found: list[Match]) -> list[Tensor]:
    """All are checked before any is changed. A weight that other modules use too is first copied."""
    for match in found:
        with walk.naming(match):
            if layers.sparse_weight(match.module) is not None:
                raise Unconvertible("it has already been converted")
            walk.matrix_of(match.module)
    users, groups = walk.users(model), list(walk.by_weight(found).values())
    for group in groups:
        chosen = {match.module for match in group}
        if not chosen.issuperset(users[walk.memory_of(weight := parameters_of(group[0].module)["weight"])]):
            assert weight is not None
            own = nn.Parameter(weight.detach().clone(), weight.requires_grad)
            for layer in chosen:
                layer.weight = own
    return [walk.matrix_of(group[0].module) for group in groups]


def _convert(module: nn.Module, config: object) -> nn.Module:
    (kind, size, sparsity), weight = configs.form_of(config), walk.matrix_of(module)
    if sparsity is not None:
        weight = weight.where(block.kept(weight, size, sparsity), 0)
    layers.install([module], FORMATS[kind].store(weight.contiguous(), size))
    return module


for _config in configs.KINDS:
    register_sparsify_handler(_config)(_convert)
