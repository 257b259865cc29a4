"""The impls of `op=sp24_mlp`: `fc2(gelu(fc1(x)))`, dense and with 2:4 activations or weights.

Each returns `y`, and given `upstream` the gradients. One that prunes activations adds which it `kept`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from ops.sparsity.api import sparse24_largest_mask_2d, sparsify24
from ops.sparsity.layer import BY_MAGNITUDE

Result = dict[str, Any]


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


def finished(y: Tensor, x: Tensor, first: Layer, second: Layer, upstream: Tensor | None) -> Result:
    if upstream is None:
        return {"y": y}
    named = zip(("x", "w1", "b1", "w2", "b2"), (x, *first, *second), strict=True)
    leaves = {f"the gradient of {name}": leaf for name, leaf in named if leaf is not None}
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), upstream), strict=True))}
