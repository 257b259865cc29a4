"""Finds the batch norm and the activation that follow a layer, and moves them into it."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ops.backend.runtime.torch_private import has_forward_hooks
from ops.depthwise.activations import IN_TORCH

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


class Fold(NamedTuple):
    names: tuple[str, ...] = ()  # of the modules that follow
    activation: str = ""  # that the last of them applies
    note: str = ""


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, (nn.Conv2d, *_NORMS)) or not any(True for _ in m.children())


def found(model: nn.Module, layers: dict[str, nn.Conv2d]) -> dict[str, Fold]:
    """What each layer can take over. The model is not changed."""
    places = collections.Counter(module for _, module in model.named_modules(remove_duplicate=False))
    folds = dict.fromkeys(layers, Fold(note="no forward that calls it could be traced"))
    for prefix, graph in _graphs(model, "", set(layers.values())):
        used = [node for node in graph.nodes if node.op in ("call_module", "get_attr")]
        uses = collections.Counter(node.target for node in used)
        uses.update(node.target.rpartition(".")[0] for node in used if node.op == "get_attr")
        modules = {
            node: model.get_submodule(prefix + node.target) for node in used if node.op == "call_module"
        }
        # Any other use, or a hook, would see the change.
        private = {
            node: module
            for node, module in modules.items()
            if uses[node.target] == places[module] == 1 and not has_forward_hooks(module)
        }
        for node in modules:
            if (name := prefix + node.target) in layers:
                folds[name] = _following(node, private, prefix)
    return folds


def apply(model: nn.Module, layer: Any, fold: Fold) -> None:
    for name in fold.names:
        if isinstance(norm := model.get_submodule(name), _NORMS):
            given = layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias
            wide: Any = [None if one is None else one.detach().double() for one in given]
            layer.weight, layer.bias = (
                nn.Parameter(one.to(given[0].dtype), given[0].requires_grad)
                for one in fuse_conv_bn_weights(*wide[:4], norm.eps, *wide[4:])  # type: ignore[call-arg]
            )
        model.set_submodule(name, nn.Identity().eval())
    if fold.activation:
        layer.activation = fold.activation


def _graphs(module: nn.Module, prefix: str, layers: set[nn.Conv2d]) -> Iterator[tuple[str, fx.Graph]]:
    """Those of the outermost modules that hold any of the layers, and that can be traced."""
    if module in layers or layers.isdisjoint(module.modules()):
        return
    try:
        # A forward may change its module, so a copy is traced.
        shared = {id(one): one for one in itertools.chain(module.parameters(), module.buffers())}
        graph = _Tracer().trace(copy.deepcopy(module, shared))
    except Exception:
        for name, child in module.named_children():
            yield from _graphs(child, f"{prefix}{name}.", layers)
    else:
        yield prefix, graph


def _following(node: fx.Node, private: dict[fx.Node, Any], prefix: str) -> Fold:
    if node not in private:
        return Fold(note="it has a hook, or another use")
    if getattr(private[node], "activation", ""):
        return Fold()
    names, user = [], _only_user(node)
    if user in private and type(norm := private[user]) in _NORMS and norm.running_var is not None:
        names.append(prefix + user.target)
        if norm.training:
            raise ValueError(
                f"'{names[0]}' is in training mode, and fold is for inference: call model.eval()"
            )
        user = _only_user(user)
    if activation := _activation_of(private[user]) if user in private else "":
        names.append(prefix + user.target)
    note = "" if names else "no batch norm or activation module has its result to itself"
    return Fold(tuple(names), activation, note)


def _only_user(node: fx.Node) -> Any:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].args == (node,) and not users[0].kwargs else None


def _activation_of(module: nn.Module) -> str:
    """By what it computes, since each library has classes of its own."""
    if module.state_dict() or module.training:
        return ""
    sizes = torch.logspace(-6, 6, 120, dtype=torch.float64, device="cpu")
    probe = torch.cat([sizes, -sizes]).view(2, 4, 5, 6)
    try:
        got = copy.deepcopy(module)(probe.clone())
        return next(name for name, one in IN_TORCH.items() if torch.allclose(got, one(probe), 1e-9, 1e-12))
    except Exception:
        return ""
