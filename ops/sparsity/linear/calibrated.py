"""Converts a model from what calibration finds.

The results wait on disk until all are there. So an error leaves the model as it was, and the dense and the
compressed model are never in memory together.
"""

import tempfile
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ops.sparsity.linear import block, configs, layers, packing, quantized, walk
from ops.sparsity.linear.formats import FORMATS
from ops.sparsity.linear.stored import Stored, Unconvertible
from ops.sparsity.linear.walk import Match
from ops.sparsity.linear.weight import SparseWeight

if TYPE_CHECKING:
    from ops.sparsity.linear.calibration.obs import Pruned

EPOCHS = 4


def convert(
    model: nn.Module,
    found: Sequence[Match],
    config: object,
    batches: Any,
    max_error: float | None,
    epochs: int,
) -> None:
    from ops.sparsity.linear import calibration
    from ops.sparsity.linear.calibration import obs

    kind, size, sparsity = configs.form_of(config)
    for match in found:
        with walk.naming(match):
            if layers.sparse_weight(match.module) is not None:
                raise Unconvertible("it has already been converted, and calibration needs its dense weight")
            weight = walk.matrix_of(match.module)
            if kind == "block" and sparsity is None and block.kept(weight, size, None).all():
                raise Unconvertible(
                    "it has no empty block: give the config a share to prune, as in sparsity=0.5"
                )
    if not found:
        return
    done: list[tuple[calibration.Outcome, int]] = []  # each with its bytes in the file
    with tempfile.TemporaryFile() as file:

        def keep(outcome: calibration.Outcome) -> None:
            count = 0
            if outcome.pruned:
                stored = _stored(outcome.pruned, kind, size, walk.matrix_of(outcome.layers[0]).dtype)
                count = file.write(packing.bytes_of(packing.packed(SparseWeight(stored))))
            done.append((outcome._replace(pruned=None), count))

        settings = calibration.Settings(obs.Target(kind, size, sparsity), max_error, epochs)
        calibration.calibrate(model, found, batches, settings, keep)
        file.seek(0)
        for outcome, count in done:
            if count:
                content = torch.frombuffer(bytearray(file.read(count)), dtype=torch.uint8)
                device = walk.matrix_of(outcome.layers[0]).device
                layers.install(outcome.layers, packing.unpacked(content, device).stored)
            for layer in outcome.layers:
                layers.note_calibration(layer, outcome.error)
    idle = {layer for outcome, _ in done if outcome.error is None for layer in outcome.layers}
    if names := [match.name for match in found if match.module in idle]:
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        warnings.warn(f"no batch called the layer '{names[0]}'{more}, which stayed dense", stacklevel=3)


def _stored(pruned: "Pruned", kind: str, size: int, dtype: torch.dtype) -> Stored:
    if pruned.scales is None:
        limits = torch.finfo(dtype)
        return FORMATS[kind].store(pruned.values.clamp(limits.min, limits.max).to(dtype), size)
    cols = pruned.values.shape[1]
    signed = (pruned.values / pruned.scales.repeat_interleave(size or cols, 1)[:, :cols]).round_()
    return quantized.of_codes(signed, pruned.scales, size, dtype)
