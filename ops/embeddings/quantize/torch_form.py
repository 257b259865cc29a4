"""The operators in plain torch. Tables of one dimension are done as one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ops.embeddings.quantize.layout import packed_bytes, trailer_bytes


def quantize(x: Tensor, dims: Sequence[int], bits: int) -> Tensor:
    if len(set(dims)) == 1:
        return _quantize(x.unflatten(1, (len(dims), dims[0])), bits).flatten(1)
    return torch.cat([_quantize(part, bits) for part in x.split(list(dims), 1)], 1)


def restore(packed: Tensor, dims: Sequence[int], bits: int, dtype: torch.dtype) -> Tensor:
    widths = [packed_bytes(dim, bits) for dim in dims]
    if len(set(dims)) == 1:
        return _restore(packed.unflatten(1, (len(dims), widths[0])), dims[0], bits).to(dtype).flatten(1)
    parts = zip(packed.split(widths, 1), dims, strict=True)
    return torch.cat([_restore(part, dim, bits).to(dtype) for part, dim in parts], 1)


def unpack(stored: Tensor, dim: int, bits: int) -> Tensor:
    """The first `dim` codes of each row."""
    if bits < 8:
        stored = torch.stack([stored >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    return stored[..., :dim]


def _quantize(x: Tensor, bits: int) -> Tensor:
    low, high = x.amin(-1, keepdim=True).float(), x.amax(-1, keepdim=True).float()
    # By a number, CUDA would multiply by its reciprocal.
    top = torch.full_like(low, 2**bits - 1)
    if bits == 8:
        bias, scale, multiplier = low, (high - low) / top, top / (high - low + 1e-8)
    else:
        bias = low.half()
        scale = ((high - bias) / top).half()
        scale = scale.masked_fill(scale == 0, 1)
        multiplier = scale.float().reciprocal()
    codes = (x - bias.float()).mul_(multiplier).round_().clamp_(0, 2**bits - 1).to(torch.uint8)
    if bits < 8:
        each, size = 8 // bits, packed_bytes(x.shape[-1], bits) - trailer_bytes(bits)
        padded = torch.nn.functional.pad(codes, (0, size * each - x.shape[-1]))
        codes = padded[..., ::each]
        for place in range(1, each):
            codes = codes | padded[..., place::each] << place * bits
    return torch.cat([codes, torch.cat([scale, bias], -1).view(torch.uint8)], -1)


def _restore(packed: Tensor, dim: int, bits: int) -> Tensor:
    trailer = packed[..., -trailer_bytes(bits) :].clone(memory_format=torch.contiguous_format)
    scale, bias = trailer.view(torch.float32 if bits == 8 else torch.float16).float().split(1, -1)
    return torch.addcmul(bias, unpack(packed, dim, bits), scale)
