"""The look-up as one of torch's operators, which a trace records."""

import functools

import torch
from torch import Tensor

from ops.backend.runtime.graphs import operator_kernel
from ops.backend.runtime.plans import MOST_SCALARS
from ops.embeddings.bags import layout, lookup

# Plans are known by the identity of their options.
_options = functools.lru_cache(MOST_SCALARS)(lookup.Options.parse)


@torch.library.custom_op("opsweep::look_up", mutates_args=["warnings"])
@operator_kernel
def look_up(weights: Tensor, warnings: Tensor, bags: list[Tensor], options: str) -> Tensor:
    """`bags` are the indices, the offsets and any per-sample weights."""
    return lookup.look_up((weights, warnings, *bags), (_options(options),))


@look_up.register_fake
def _(weights: Tensor, warnings: Tensor, bags: list[Tensor], options: str) -> Tensor:
    given = _options(options)
    batch = torch.sym_max(bags[1].numel() - 1, 0) // len(given.feature_tables)
    width = sum(layout.output_widths(given.output_tables, given.output_bits))
    return weights.new_empty(
        bags[0].numel() if given.pooling == "none" else batch, width, dtype=given.output_dtype
    )
