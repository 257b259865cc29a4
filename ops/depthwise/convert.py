"""Converts a model's depthwise layers, and says what became of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ops.backend.runtime.tables import table
from ops.depthwise import folding
from ops.depthwise.geometry import Pair, geometry_of
from ops.depthwise.layer import DepthwiseConv2d
from ops.depthwise.tiling import why_torch_backward

_FOLDED = "folded"  # an attribute of each layer that was looked at for folding


class _Bare(nn.Conv2d):
    """A subclass that adds no more than this one computes what `nn.Conv2d` does."""

    def __init__(self) -> None: ...


@dataclass(frozen=True)
class LayerSummary:
    name: str
    is_converted: bool
    folded: tuple[str, ...]  # the names of the modules whose work it has taken over
    note: str  # why it stays torch's, or why nothing was folded


@dataclass(frozen=True)
class Summary:
    """Prints as a table."""

    layers: list[LayerSummary]

    def __repr__(self) -> str:
        lines = [
            (one.name, "opsweep" if one.is_converted else "torch", ", ".join(one.folded), one.note)
            for one in self.layers
        ]
        count = sum(one.is_converted for one in self.layers)
        total = f"{count} of {len(self.layers)} depthwise layers are converted."
        return table([("layer", "kernels", "folded", ""), *lines], "<<<<") + "\n" + total


def convert_(model: nn.Module, *, fold: bool = False) -> nn.Module:
    """Makes each depthwise `nn.Conv2d` a `DepthwiseConv2d`, in place, and returns the model.

    `fold` is for inference. It moves the batch norm and the activation that follow a layer into that layer.
    """
    layers = _depthwise_layers(model)
    if not layers:
        raise ValueError("the model has no depthwise layer: an nn.Conv2d whose groups are its in_channels")
    layers = {name: layer for name, layer in layers.items() if not _why_left(layer)}
    folds = folding.found(model, layers) if fold else {}
    for layer in layers.values():
        if not isinstance(layer, DepthwiseConv2d):
            layer.__class__ = DepthwiseConv2d
    for name, found in folds.items():
        folding.apply(model, layers[name], found)
        if not vars(layers[name]).get(_FOLDED, ((),))[0] or found.names:
            vars(layers[name])[_FOLDED] = found.names, found.note
    return model


def summary(model: nn.Module) -> Summary:
    """Each depthwise layer, with whose kernels it runs on and why."""
    found = []
    for name, layer in _depthwise_layers(model).items():
        is_converted, (folded, note) = isinstance(layer, DepthwiseConv2d), vars(layer).get(_FOLDED, ((), ""))
        note = _why_left(layer) or (note if is_converted else "convert_ has not been called")
        found.append(LayerSummary(name, is_converted, folded, note))
    return Summary(found)


def _depthwise_layers(model: nn.Module) -> dict[str, nn.Conv2d]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1
    }


def _why_left(layer: nn.Conv2d) -> str | None:
    own = (vars(kind) for kind in type(layer).__mro__ if kind not in nn.Conv2d.__mro__)
    added = {name for names in own for name in names} - {*vars(_Bare), "__annotations__", "__slotnames__"}
    if not isinstance(layer, DepthwiseConv2d) and (added or "forward" in vars(layer)):
        return f"it is a {type(layer).__name__} with its own {min(added, default='forward')}"
    return why_slower(layer.kernel_size, layer.stride, layer.dilation)


def why_slower(filter_size: Sequence[int], stride: Pair, dilation: Pair) -> str | None:
    """Why our kernels would not speed such a layer up, if they would not."""
    return why_torch_backward(
        geometry_of((1, 1, 1, 1), (1, 1, *filter_size), stride, "SAME", dilation, "NCHW")
    )
