"""The impls of `op=sp24_mlp`: `fc2(gelu(fc1(x)))`, dense and with 2:4 activations or weights.

Each returns `y`, and given `upstream` the gradients. One that prunes activations adds which it `kept`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from ops.backend.case import Case
from ops.sparsity.api import sparse24_largest_mask_2d, sparsify24
from ops.sparsity.layer import BY_MAGNITUDE, Sparse24Linear

Result = dict[str, Any]

MICRO_BATCHES = 4


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def dense(x: Tensor, first: Layer, second: Layer, upstream: Tensor | None) -> Result:
    return finished(linear(gelu(linear(x, *first)), *second), x, first, second, upstream)


def dense_mask(x: Tensor, first: Layer, second: Layer, upstream: Tensor | None) -> Result:
    hidden = linear(x, *first)
    kept = sparse24_largest_mask_2d(hidden)
    return finished(linear(gelu(hidden * kept), *second), x, first, second, upstream) | {"kept": kept}


def act24(x: Tensor, first: Layer, second: Layer, upstream: Tensor | None) -> Result:
    active = sparsify24(linear(x, *first), gelu=True)
    return finished(linear(active, *second), x, first, second, upstream) | {"kept": active}


def w24(x: Tensor, first: Layer, second: Layer, upstream: Tensor | None) -> Result:
    hidden = gelu(linear(x, sparsify24(first.weight, BY_MAGNITUDE, gradient="24dense"), first.bias))
    y = linear(hidden, sparsify24(second.weight, BY_MAGNITUDE, gradient="24dense"), second.bias)
    return finished(y, x, first, second, upstream)


def in_micro_batches(
    case: Case, x: Tensor, first: Layer, second: Layer, upstream: Tensor, sparse: bool
) -> Callable[[], Result]:
    """A step of modules, which adds up the gradients of `x` as each of four micro-batches."""
    x, share = x.detach().requires_grad_(), upstream / MICRO_BATCHES
    modules = [(Sparse24Linear if sparse else nn.Linear)(1, 1, False, "meta") for _ in range(2)]
    for module, layer in zip(modules, (first, second), strict=True):
        module.weight, module.bias = (one if one is None else nn.Parameter(one.detach()) for one in layer)  # type: ignore[assignment]
    leaves = _leaves(x, *(Layer(one.weight, one.bias) for one in modules))
    # Its step has the weights packed again.
    optimizer = torch.optim.SGD([torch.zeros(0, requires_grad=True)])

    def step() -> Result:
        optimizer.step()
        for leaf in leaves.values():
            leaf.grad = None
        for _ in range(MICRO_BATCHES):
            (y := modules[1](gelu(modules[0](x)))).backward(share)
        return {"y": y, **{name: leaf.grad for name, leaf in leaves.items()}}

    return step


def finished(y: Tensor, x: Tensor, first: Layer, second: Layer, upstream: Tensor | None) -> Result:
    if upstream is None:
        return {"y": y}
    leaves = _leaves(x, first, second)
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), upstream), strict=True))}


def _leaves(x: Tensor, first: Layer, second: Layer) -> dict[str, Tensor]:
    named = zip(("x", "w1", "b1", "w2", "b2"), (x, *first, *second), strict=True)
    return {f"the gradient of {name}": leaf for name, leaf in named if leaf is not None}
