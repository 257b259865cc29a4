"""One layer, by the optimal brain surgeon's update: each column's error is made up for by the later columns.

A `hessian` is the sum of `x x^T` over the layer's inputs. Weights have a row for each output, in float32.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ops.sparsity.linear import block
from ops.sparsity.linear.stored import Unconvertible

# The share of the mean of the Hessian's diagonal that is added to it.
DAMPING = 0.01
# The columns whose updates of the later ones are made together.
PANEL = 128
# The shares of a run's largest weight that are tried as the end of its range.
CLIPS = (1.0, 0.93, 0.86, 0.79, 0.72, 0.65, 0.58)
_BITS = {"int8": 8, "int4": 4}


class Target(NamedTuple):
    kind: str
    size: int  # as in `Stored`
    sparsity: float | None = None  # the share of blocks to prune; None prunes those that are zeros


class Pruned(NamedTuple):
    values: Tensor
    kept: Tensor
    scales: Tensor | None = None  # a column for each run. The values are whole multiples of them


def prune(weight: Tensor, hessian: Tensor, target: Target) -> Pruned:
    if not weight.isfinite().all():
        raise Unconvertible("its weight has a NaN or an infinity")
    if not hessian.isfinite().all():
        raise Unconvertible("a calibration batch gave it a NaN or an infinity")
    if target.kind == "block":
        scores = weight.square() * hessian.diagonal()
        kept = block.kept(
            scores.sqrt() if target.sparsity is not None else weight, target.size, target.sparsity
        )
        return _solved(weight, hessian, _by_importance(hessian, 1), kept, None, 0)
    cols = weight.shape[1]
    weight, hessian = functional.pad(weight, (0, -cols % 4)), functional.pad(hessian, (0, -cols % 4) * 2)
    values, kept, _ = _solved(weight, hessian, _by_importance(hessian, 4), None, None, 0)
    return Pruned(values[:, :cols], kept[:, :cols])


def quantize(pruned: Pruned, hessian: Tensor, target: Target, dtype: torch.dtype) -> Pruned:
    """The scales are numbers of the layer's `dtype`, as a kernel may round them to it."""
    if not (bits := _BITS.get(target.kind)):
        return pruned
    cols = pruned.values.shape[1]
    scales = _scales(pruned.values, hessian.diagonal(), bits, size := target.size or cols, dtype)
    each = scales.repeat_interleave(size, 1)[:, :cols]
    return _solved(pruned.values, hessian, _by_importance(hessian, 1), pruned.kept, each, bits)._replace(
        scales=scales
    )


def error(weight: Tensor, changed: Tensor, hessian: Tensor) -> float:
    """The root mean square of the change in the layer's products, over that of the products."""
    moved, whole = (float(((one @ hessian) * one).sum()) for one in (changed - weight, weight))
    return float(max(moved, 0) / whole) ** 0.5 if whole > 0 else 0.0


def _by_importance(hessian: Tensor, run: int) -> Tensor:
    """The columns, in whole runs. Those with large inputs go first, with most others to make up for them."""
    runs = hessian.diagonal().view(-1, run).sum(1).argsort(descending=True, stable=True)
    return torch.flatten(runs[:, None] * run + torch.arange(run, device=runs.device))


def _scales(weight: Tensor, importance: Tensor, bits: int, size: int, dtype: torch.dtype) -> Tensor:
    rows, cols = weight.shape
    runs = functional.pad(weight, (0, -cols % size)).view(rows, -1, size)
    importance = functional.pad(importance + DAMPING * importance.mean(), (0, -cols % size)).view(-1, size)
    best: Tensor | None = None
    least: Tensor | None = None
    for clip in CLIPS:
        scales = (runs.abs().amax(2, keepdim=True) * (clip / (2 ** (bits - 1) - 0.5))).clamp_(min=1e-7)
        scales = scales.to(dtype).float()
        errors = ((_rounded(runs, scales, bits) - runs).square_() * importance).sum(2, keepdim=True)
        best = scales if best is None or least is None else scales.where(errors < least, best)
        least = errors if least is None else errors.minimum(least)
    assert best is not None
    return best[:, :, 0]


def _rounded(values: Tensor, scales: Tensor, bits: int) -> Tensor:
    most = 1 << bits - 1
    return (values / scales).round_().clamp_(-most, most - 1).mul_(scales)


def _solved(
    weight: Tensor, hessian: Tensor, order: Tensor, kept: Tensor | None, scales: Tensor | None, bits: int
) -> Pruned:
    """Goes through the columns in `order`. With no `kept`, two of each four are chosen on the way."""
    factor = _inverse_factor(hessian[order][:, order])
    pivots, columns = factor.diagonal(), weight.t()[order]  # so that a column is contiguous
    masks = torch.empty_like(columns, dtype=torch.bool) if kept is None else kept.t()[order]
    steps = None if scales is None else scales.t()[order]
    for start in range(0, len(columns), PANEL):
        stop = min(start + PANEL, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for at in range(start, stop):
            if kept is None and not at % 4:
                saliency = (columns[at : at + 4] / pivots[at : at + 4, None]).abs_()
                masks[at : at + 4] = saliency.argsort(dim=0, stable=True).argsort(0) >= 2
            column = columns[at]
            new = (column if steps is None else _rounded(column, steps[at], bits)) * masks[at]
            lost = torch.div(column - new, pivots[at], out=errors[at - start])
            column.copy_(new)
            columns[at + 1 : stop].addr_(factor[at, at + 1 : stop], lost, alpha=-1)
        columns[stop:].addmm_(factor[start:stop, stop:].t(), errors, alpha=-1)
    back = order.argsort()
    return Pruned(columns[back].t().contiguous(), masks[back].t().contiguous())


def _inverse_factor(hessian: Tensor) -> Tensor:
    """The upper `U` whose `U^T U` is the inverse of the damped Hessian."""
    eye = torch.eye(len(hessian), device=hessian.device)
    scaled = (hessian / hessian.diagonal().mean().clamp(min=1e-30)).flip(0, 1)
    for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):  # rounding can leave it indefinite
        lower, failed = torch.linalg.cholesky_ex(scaled + damping * eye)
        if not failed:
            break
    inverse: Tensor = torch.linalg.solve_triangular(lower.flip(0, 1), eye, upper=True)
    return inverse.contiguous()
