"""Gives a layer its converted weight, and says what became of each layer of a model."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ops.backend.runtime.tables import table
from ops.backend.runtime.torch_private import parameters_of
from ops.sparsity.linear import walk
from ops.sparsity.linear.stored import Stored
from ops.sparsity.linear.weight import SparseWeight

_ERROR = "calibration_error"  # an attribute of each layer that calibration has seen


@dataclass(frozen=True)
class LayerSummary:
    name: str
    shape: tuple[int, ...]
    form: str  # "dense", or as in "2:4 int8"
    dense_bytes: int
    stored_bytes: int
    error: float | None  # in calibration
    note: str  # why it is dense


@dataclass(frozen=True)
class Summary:
    """Prints as a table."""

    layers: list[LayerSummary]
    dense_bytes: int  # of all the model's parameters, if none were converted
    stored_bytes: int

    @property
    def saved_bytes(self) -> int:
        return self.dense_bytes - self.stored_bytes

    def __repr__(self) -> str:
        lines = [("layer", "shape", "form", "MB dense", "MB now", "error", "")]
        for one in self.layers:
            sizes = (f"{count / 1e6:.2f}" for count in (one.dense_bytes, one.stored_bytes))
            error = "" if one.error is None else f"{one.error:.3f}"
            lines.append(
                (one.name, "x".join(map(str, one.shape)), one.form, next(sizes), next(sizes), error, one.note)
            )
        count = sum(one.form != "dense" for one in self.layers)
        return table(lines, "<<<>>><") + (
            f"\n{count} of {len(self.layers)} linear layers are converted. The parameters take "
            f"{self.stored_bytes / 1e6:,.2f} MB, which saves {self.saved_bytes / 1e6:,.2f} MB."
        )


def summary(model: nn.Module) -> Summary:
    """Each linear layer with its form and its bytes, and why it is dense if it is."""
    users, found = walk.users(model), []
    for name, layer in model.named_modules():
        if walk.is_linear(layer) and (weight := parameters_of(layer).get("weight")) is not None:
            error, is_calibrated = vars(layer).get(_ERROR), _ERROR in vars(layer)
            form, note = "dense", walk.why_left(layer, users) or "it was not chosen"
            if isinstance(weight, SparseWeight):
                form, note = weight.description, ""
            elif is_calibrated:
                note = "no batch called it" if error is None else "its error is over max_error"
            found.append(
                LayerSummary(
                    name, tuple(weight.shape), form, _dense_bytes(weight), _bytes(weight), error, note
                )
            )
    parameters = list(model.parameters())
    return Summary(found, sum(map(_dense_bytes, parameters)), sum(map(_bytes, parameters)))


def sparse_weight(module: nn.Module) -> SparseWeight | None:
    weight = parameters_of(module).get("weight")
    return weight if isinstance(weight, SparseWeight) else None


def install(sharing: Iterable[nn.Module], stored: Stored) -> None:
    """The layers then have one weight."""
    made: dict[bool, nn.Parameter] = {}
    for layer in sharing:
        weight = SparseWeight(stored, is_transposed=walk.is_transposed(layer))
        layer.weight = made.setdefault(weight.is_transposed, nn.Parameter(weight, requires_grad=False))
        vars(layer).pop(_ERROR, None)
        describe(layer)


def describe(layer: nn.Module) -> None:
    """Holding the layer itself would make a cycle, and its weights would outlive `del model`."""
    vars(layer)["extra_repr"] = functools.partial(
        extra_repr, type(layer).extra_repr(layer), parameters_of(layer)
    )


def require_fit(loaded: Tensor, shape: Sequence[int], module: nn.Module, attribute: str) -> None:
    if loaded.shape != shape:
        raise ValueError(f"it has the shape {list(loaded.shape)}, and the model's has {list(shape)}")
    if isinstance(loaded, SparseWeight):
        is_weight = attribute == "weight" and walk.is_linear(module)
        if not is_weight or loaded.is_transposed != walk.is_transposed(module):
            raise ValueError(
                f"it is the converted weight of another kind of layer than {type(module).__name__}"
            )


def note_calibration(layer: nn.Module, error: float | None) -> None:
    vars(layer)[_ERROR] = error


def extra_repr(plain: str, parameters: Mapping[str, Any]) -> str:
    weight = parameters.get("weight")
    return f"{plain}, weight={weight.description}" if isinstance(weight, SparseWeight) else plain


def _dense_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def _bytes(tensor: Tensor) -> int:
    return tensor.stored_bytes if isinstance(tensor, SparseWeight) else _dense_bytes(tensor)
