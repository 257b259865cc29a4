"""A part of a model that can be called again and again on what the batches gave it, with other weights."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ops.backend.runtime.torch_private import (
    buffers_of,
    parameters_of,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from ops.sparsity.linear import codes, walk
from ops.sparsity.linear.calibration.streams import Arguments, Calls, replacing_forward
from ops.sparsity.linear.walk import Match


class Part:
    """It computes in float32 where it can: gradients underflow in half, and many CPUs are slow in 16 bits."""

    def __init__(
        self, module: nn.Module, groups: list[list[Match]], calls: Sequence[Calls], rounds_inputs: bool
    ) -> None:
        """Each of `groups` shares a weight, which is known by the group's place."""
        self.groups, self.calls, self._module, self._rounds_inputs = groups, calls, module, rounds_inputs
        self._hessians: dict[int, Tensor] | None = None  # while they are being summed
        self._last: tuple[Tensor, Tensor, Tensor] | None = None  # an input, its values and its product
        self._real: Tensor | None = None  # of the batch that is being summed
        self._dense: dict[int, Any] = {}
        # One layer's results are cheap to make again, and a head's are huge.
        self._keeps_results = len(groups) > 1
        native = module.forward(*(given := tree_map(_copied, calls[0].dense))[0], **given[1])
        self._dtypes = [getattr(leaf, "dtype", None) for leaf in tree_leaves(native)]
        tables: list[Any] = [table(one) for one in module.modules() for table in (parameters_of, buffers_of)]
        self._wide = [
            (table, name, value.detach().to(torch.float32, copy=value.is_inference()))
            for table in tables
            for name, value in table.items()
            if value is not None and value.is_floating_point() and value.dtype != torch.float64
        ]
        self._is_wide = True
        try:
            self.dense_result(0)
        except RuntimeError:  # its code names a dtype
            self._wide, self._is_wide = [], False

    def weight(self, place: int) -> Tensor:
        return walk.matrix_of(self.groups[place][0].module).float()

    def dtype(self, place: int) -> torch.dtype:
        return walk.matrix_of(self.groups[place][0].module).dtype

    def hessians(self) -> dict[int, Tensor]:
        """Of the layers that were called, on the compressed model's activations."""
        self._hessians = found = dict[int, Tensor]()
        for call in self.calls:
            self._real = call.real
            self.call(call.sparse, {})
        self._hessians = self._last = None
        return found

    def dense_result(self, batch: int) -> Any:
        if batch in self._dense:
            return self._dense[batch]
        with torch.no_grad():
            result = self.call(self.calls[batch].dense, {})
        return self._dense.setdefault(batch, result) if self._keeps_results else result

    def outputs(self, weights: Mapping[int, Tensor]) -> Iterator[tuple[Any, Any]]:
        """Each batch's two results, in the model's own dtypes."""
        for batch, call in enumerate(self.calls):
            dense = self._narrowed(self.dense_result(batch))
            self._dense.pop(batch, None)
            yield dense, self._narrowed(self.call(call.sparse, weights))

    def call(self, arguments: Arguments, weights: Mapping[int, Tensor]) -> Any:
        """With `weights` in place of those layers' own."""
        with contextlib.ExitStack() as stack:
            for table, name, wide in self._wide:
                stack.callback(table.__setitem__, name, table[name])
                table[name] = wide
            for place, group in enumerate(self.groups):
                for layer in {match.module for match in group}:
                    forward = functools.partial(self._layer, layer, layer.forward, place, weights.get(place))
                    stack.enter_context(replacing_forward(layer, forward))
            args, kwargs = tree_map(functools.partial(_copied, is_wide=self._is_wide), arguments)
            return self._module.forward(*args, **kwargs)

    def _layer(
        self, layer: nn.Module, usual: Any, place: int, weight: Tensor | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        x = (*args, *kwargs.values())[0]
        if self._hessians is not None and x.numel():
            product = self._product(x)
            self._hessians[place] = self._hessians[place] + product if place in self._hessians else product
        if weight is None:
            return usual(*args, **kwargs)
        if self._rounds_inputs:  # the gradient passes as if it were not rounded
            x = x + (
                torch.mul(*codes.of_input(x.detach().reshape(-1, x.shape[-1]))).view_as(x) - x.detach()
            ).to(x.dtype)
        table: Any = parameters_of(layer)
        own, table["weight"] = (
            table["weight"],
            (weight.t() if walk.is_transposed(layer) else weight).to(table["weight"].dtype),
        )
        try:
            return usual(x, *args[1:]) if args else usual(**kwargs | {next(iter(kwargs)): x})
        finally:
            table["weight"] = own

    def _product(self, x: Tensor) -> Tensor:
        """Layers that follow each other often have one input."""
        if not (self._last and self._last[0] is x and torch.equal(self._last[1], x)):
            rows = unpadded(x, self._real).reshape(-1, x.shape[-1]).float()
            with torch.autocast(x.device.type, enabled=False):
                self._last = x, x.clone(), rows.t() @ rows
        return self._last[2]

    def _narrowed(self, result: Any) -> Any:
        leaves, layout = tree_flatten(result)
        pairs = zip(leaves, self._dtypes, strict=False) if len(leaves) == len(self._dtypes) else ()
        return tree_unflatten(
            [one.to(dtype) if isinstance(one, Tensor) else one for one, dtype in pairs] or leaves, layout
        )


def unpadded(activations: Tensor, real: Tensor | None) -> Tensor:
    """Without the rows of padding, if it has a row for each token."""
    if real is not None and activations.shape[:-1] in (real.shape, (real.numel(),)):
        return activations.flatten(0, -2)[real.flatten().to(activations.device)]
    return activations


def _copied(leaf: Any, is_wide: bool = False) -> Any:
    """A part may write its inputs, or add to a cache that it is given."""
    if isinstance(leaf, Tensor):
        widens = is_wide and leaf.is_floating_point() and leaf.dtype != torch.float64
        return leaf.to(torch.float32 if widens else leaf.dtype, copy=True)
    return leaf if callable(leaf) else copy.deepcopy(leaf)
