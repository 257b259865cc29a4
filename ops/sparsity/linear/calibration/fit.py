"""Fits the weights that a part keeps, by gradient descent, so that it answers as the dense part does."""

import math
import random
from collections.abc import Mapping

import torch
from torch import Tensor

from ops.backend.runtime.torch_private import tree_leaves
from ops.sparsity.linear.calibration.obs import Pruned
from ops.sparsity.linear.calibration.part import Part, unpadded

# Adam's largest step, as a share of the root mean square of a layer's weights.
RATE = 0.01
WARM_UP_STEPS = 4
JUDGED_BATCHES = 2


def fitted(part: Part, pruned: Mapping[int, Pruned], epochs: int) -> dict[int, Pruned]:
    weights = {place: one.values.clone().requires_grad_() for place, one in pruned.items()}
    masks = [one.kept.float() for one in pruned.values()]
    rates = [RATE * float(one.values.square().mean().sqrt()) for one in pruned.values()]
    groups = [{"params": [weight], "lr": rate} for weight, rate in zip(weights.values(), rates, strict=True)]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    shuffle, count = random.Random(0).sample, len(part.calls)
    order = [batch for _ in range(epochs) for batch in shuffle(range(count), count)]
    for step, batch in enumerate(order):
        with torch.enable_grad():
            if not (distance := _distance(part, batch, weights)).requires_grad:
                continue
            gradients = torch.autograd.grad(distance, list(weights.values()), allow_unused=True)
        share = min((step + 1) / WARM_UP_STEPS, 1 - step / len(order))
        for group, rate, gradient, mask in zip(optimizer.param_groups, rates, gradients, masks, strict=True):
            group["lr"] = rate * share
            group["params"][0].grad = None if gradient is None else (gradient * mask).nan_to_num_(0, 0, 0)
        optimizer.step()
    return {place: Pruned(weights[place].detach(), one.kept) for place, one in pruned.items()}


def loss(part: Part, weights: Mapping[int, Tensor]) -> float:
    total = sum(
        float(_distance(part, batch, weights)) for batch in range(min(len(part.calls), JUDGED_BATCHES))
    )
    return math.inf if math.isnan(total) else total


def _distance(part: Part, batch: int, weights: Mapping[int, Tensor]) -> Tensor:
    """Each row's squared error over its squared size, since a few tokens have huge activations."""
    results = map(tree_leaves, (part.call(part.calls[batch].sparse, weights), part.dense_result(batch)))
    total = torch.zeros(())
    for got, want in zip(*results, strict=False):
        if isinstance(got, Tensor) and got.is_floating_point() and got.ndim > 1 and got.shape == want.shape:
            got, want = (unpadded(one, part.calls[batch].real) for one in (got, want))
            if not want.numel():
                continue
            is_finite = want.isfinite()  # a mask may be passed on
            error, size = ((one.float().where(is_finite, 0)).square().mean(-1) for one in (got - want, want))
            total = total + (error / size.maximum(size.median() / 4).clamp(min=1e-30)).mean()
    return total
