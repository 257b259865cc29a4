"""FBGEMM's operators, as rivals. Tables of one dimension are given to it as the rows of one, in one call."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ops.backend.case import Case, chosen
from ops.backend.runtime.fbgemm import operator, why_unavailable
from ops.embeddings.quantize.bench import dims_of
from ops.embeddings.quantize.layout import BITS, packed_bytes

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}

Step = Callable[[Tensor], Tensor]


def quantize(case: Case, x: Tensor, dims: Sequence[int], bits: int) -> Callable[[], Tensor]:
    return functools.partial(_by_table(quantizer(x.dtype, bits), dims), x)


def restore(
    case: Case, packed: Tensor, dims: Sequence[int], bits: int, dtype: torch.dtype
) -> Callable[[], Tensor]:
    return functools.partial(restorer(dims, bits, dtype, case.device), packed)


def skip(case: Case) -> str | None:
    if case.dtype == torch.bfloat16:
        return "FBGEMM does not take bfloat16 at every bit width and on both devices"
    return why_unsupported(dims_of(case), chosen(case, "bits", BITS), case.device, case.variant == "restore")


def why_unsupported(dims: Sequence[int], bits: int, device: torch.device, restoring: bool) -> str | None:
    if bits < 8 and any(dim * bits % 16 for dim in dims):
        return f"at {bits} bits FBGEMM needs dimensions that are multiples of {16 // bits}"
    if bits == 8 and device.type == "cuda":
        if any(dim % 4 for dim in dims):
            return "on CUDA, FBGEMM pads a dimension that is not a multiple of 4 with uninitialised bytes"
        if restoring and len(dims) > 1 and any(dim % 8 for dim in dims):
            return "FBGEMM's mixed-dimension inverse faults unless dimensions are multiples of 8"
    return why_unavailable(device)


def quantizer(dtype: torch.dtype, bits: int) -> Step:
    source = "Half" if dtype == torch.float16 else "Float"
    if bits == 8:
        step: Step = operator(f"{source}ToFused8BitRowwiseQuantized")
        return step
    return functools.partial(operator(f"{source}ToFusedNBitRowwiseQuantizedSBHalf"), bit_rate=bits)


def restorer(dims: Sequence[int], bits: int, dtype: torch.dtype, device: torch.device) -> Step:
    widths, target = [packed_bytes(dim, bits) for dim in dims], "Half" if dtype == torch.float16 else "Float"
    if bits == 8 and len(dims) > 1 and device.type == "cuda":
        offsets = torch.tensor([0, *itertools.accumulate(widths)], dtype=torch.int32, device=device)
        mixed = operator("Fused8BitRowwiseQuantizedToFloatMixedDim")
        return lambda packed: mixed(packed, offsets, DTYPE_CODES[dtype])
    if bits == 8:
        return _by_table(operator(f"Fused8BitRowwiseQuantizedTo{target}"), widths)
    return _by_table(
        functools.partial(operator(f"FusedNBitRowwiseQuantizedSBHalfTo{target}"), bit_rate=bits), widths
    )


def _by_table(step: Step, widths: Sequence[int]) -> Step:
    if len(widths) == 1:
        return step
    if len(set(widths)) == 1:
        return lambda rows: step(rows.view(-1, widths[0])).unflatten(0, (len(rows), len(widths))).flatten(1)
    return lambda rows: torch.cat([step(part.contiguous()) for part in rows.split(list(widths), 1)], 1)
