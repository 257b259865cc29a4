"""Prunes and quantises a model from its activations, a part at a time.

Each layer of a part is pruned as SparseGPT does (Frantar and Alistarh, 2023). The weights that stay are then
fitted so that the part, given what the pruned parts before it give, answers as the dense model does there.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from tqdm.auto import tqdm

from ops.sparsity.linear import walk
from ops.sparsity.linear.calibration import fit, obs, streams
from ops.sparsity.linear.calibration.obs import Pruned, Target
from ops.sparsity.linear.calibration.part import Part
from ops.sparsity.linear.walk import Match


@dataclass(frozen=True)
class Settings:
    target: Target
    max_error: float | None
    epochs: int


class Outcome(NamedTuple):
    layers: list[nn.Module]  # which share one weight
    pruned: Pruned | None  # None if they stay dense
    error: float | None  # None if no batch called them


def calibrate(
    model: nn.Module,
    found: Sequence[Match],
    batches: Any,
    settings: Settings,
    keep: Callable[[Outcome], None],
) -> None:
    """Leaves the model as it is, and gives `keep` what each weight should become."""
    waiting = walk.by_weight(found)
    parts = streams.parts_of(model, {match.module for match in found})

    def compress(module: nn.Module, calls: Sequence[streams.Calls]) -> Iterator[tuple[Any, Any]]:
        inside = set(module.modules())
        groups = [
            waiting.pop(key) for key, its in list(waiting.items()) if any(one.module in inside for one in its)
        ]
        bar.set_postfix_str(groups[0][0].name if groups else "")
        with walk.naming(groups[0][0]) if groups else contextlib.nullcontext():
            part = Part(module, groups, calls, rounds_inputs=settings.target.kind == "int8")
            weights = _compressed(part, settings, keep)
        bar.update(len(groups))
        return part.outputs(weights)

    with tqdm(total=len(waiting), desc="Calibrating", unit="layer") as bar:
        streams.run(model, batches, parts, compress)
        for group in waiting.values():
            keep(Outcome([one.module for one in group], None, None))
            bar.update()


def _compressed(part: Part, settings: Settings, keep: Callable[[Outcome], None]) -> dict[int, Tensor]:
    """The new values of the part's weights, by their places."""
    target, hessians = settings.target, part.hessians()
    pruned, final, errors = {}, {}, {}
    for place, group in enumerate(part.groups):
        with walk.naming(group[0]):
            if (hessian := hessians.get(place)) is None:
                keep(Outcome([one.module for one in group], None, None))
                continue
            first = obs.prune(weight := part.weight(place), hessian, target)
            result = obs.quantize(first, hessian, target, part.dtype(place))
        errors[place] = obs.error(weight, result.values, hessian)
        if settings.max_error is None or errors[place] <= settings.max_error:
            pruned[place], final[place] = first, result

    if pruned and settings.epochs:
        finish = functools.partial(_quantized, part, hessians, target)
        fitted = finish(fit.fitted(part, pruned, settings.epochs))
        final = min(final, fitted, key=lambda one: fit.loss(part, {n: it.values for n, it in one.items()}))
    for place, error in errors.items():
        keep(Outcome([one.module for one in part.groups[place]], final.get(place), error))
    return {place: one.values for place, one in final.items()}


def _quantized(
    part: Part, hessians: dict[int, Tensor], target: Target, pruned: dict[int, Pruned]
) -> dict[int, Pruned]:
    return {
        place: obs.quantize(one, hessians[place], target, part.dtype(place)) for place, one in pruned.items()
    }
