"""torchao's symmetric quantisers. Every step is rounded to the tensor's dtype, as it is there.

Each gives signed codes in that dtype, and float32 scales with a column for each run of `size` inputs.
"""

import torch
from torch import Tensor
from torch.nn import functional


def of_weight(pruned: Tensor, bits: int, size: int) -> tuple[Tensor, Tensor]:
    (rows, cols), most = pruned.shape, 2 ** (bits - 1)
    runs = functional.pad(pruned, (0, -cols % size)).view(rows, -(-cols // size), size)
    codes, scales = _quantized(runs, most - 0.5, 2.0**-23 if bits == 8 else 1e-6)
    return codes.clamp_(-most, most - 1).flatten(1)[:, :cols], scales[:, :, 0]


def of_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """8 bits, with a scale for each row."""
    largest = x.abs().amax(1, keepdim=True) if x.shape[1] else x.new_zeros(len(x), 1)
    scales = _divided(largest, 127).clamp_(min=1e-5)
    if x.dtype == torch.float16:
        scales = scales.float()
    return (x * (1 / scales)).round_().clamp_(-127, 127).to(x.dtype), scales.float()


def _quantized(runs: Tensor, steps: float, least: float) -> tuple[Tensor, Tensor]:
    largest = runs.abs().amax(2, keepdim=True)
    scales = _divided(largest, steps).clamp_(min=least)
    codes, overflows = (runs * (1 / scales)).round_(), (1 / scales).isinf()
    if not overflows.any():
        return codes, scales.float()
    # In half, a tiny scale has no reciprocal, so its run is done in float32.
    wide_codes, wide_scales = _quantized(runs.float(), steps, least)
    return wide_codes.to(runs.dtype).where(overflows, codes), wide_scales.where(overflows, scales.float())


def _divided(values: Tensor, divisor: float) -> Tensor:
    """Given a Python number, torch on a GPU multiplies by its reciprocal, which rounds differently."""
    return values / values.new_full((), divisor)
