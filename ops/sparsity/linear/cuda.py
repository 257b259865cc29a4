"""Launches the Hopper kernels."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ops.backend import cuda as backend
from ops.backend.runtime.plans import allocator, row_major
from ops.backend.runtime.tma_tiles import ALIGNMENT, tensor_map
from ops.backend.runtime.torch_private import current_gpu
from ops.sparsity.layout import padded
from ops.sparsity.linear import input_kernel, product_kernel
from ops.sparsity.linear.stored import Stored
from ops.sparsity.linear.tiling import STRIP, Tile, strip_of, tiles_in, tiling_for, tma_tiles_of, tuned_tile

MOST_PLANS = 4096
# What stays in L2 while the weights pass through.
BAND_BYTES = 16 << 20

LaunchPlan = Callable[[Tensor, Tensor | None], Tensor]


def linear(x: Tensor, stored: Stored, bias: Tensor | None, tile: Tile | None = None) -> Tensor:
    """No side is 0. `tile` replaces the tuned one."""
    if (device := x.get_device()) >= 0 and device != current_gpu():
        with torch.cuda.device(device):
            return linear(x, stored, bias, tile)
    if x.shape[1] % 8:
        x = functional.pad(x, (0, -x.shape[1] % 8))
    if not _is_in_order(x) or x.data_ptr() % ALIGNMENT:
        x = x.clone(memory_format=torch.contiguous_format)
    return _plan_for(x, stored, tile)(
        x, bias if bias is None or _is_in_order(bias) else bias.clone().contiguous()
    )


def direct_plan(x: Tensor, stored: Stored, bias: Tensor | None) -> LaunchPlan | None:
    """For arguments like these that need no copy, if `x` is aligned. It may have any rank."""
    is_direct = _is_in_order(x) and (bias is None or _is_in_order(bias)) and not x.shape[-1] % 8
    return _plan_for(x, stored, None) if is_direct else None


def _is_in_order(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_neg()


def _plan_for(x: Tensor, stored: Stored, tile: Tile | None) -> LaunchPlan:
    addresses = [part.data_ptr() for part in stored.parts]
    return _plan(x.device, tile, x.shape[:-1], *stored[:4], stored.parts[-1].numel(), *addresses)


@functools.lru_cache(MOST_PLANS)
def _plan(
    device: torch.device,
    tile: Tile | None,
    batch: tuple[int, ...],
    kind: str,
    shape: tuple[int, int],
    dtype: torch.dtype,
    size: int,
    count: int,
    *parts: int,
) -> LaunchPlan:
    """`parts` are addresses, and `count` the elements of the last. It keeps nothing of their values."""
    (outputs, inputs), index, allocate = shape, device.index, allocator(device)
    rows = math.prod(batch)
    tile = tile or tuned_tile(kind, size, rows, shape, dtype, device)
    tiling = tiling_for(kind, size, rows, shape, units := backend.multiprocessors(index), tile)
    tma_tiles, width = tma_tiles_of(kind, size, tiling), inputs + 7 & -8
    x_bytes, x_pitch = (width, width + 15 & -16) if kind == "int8" else (2 * width, 2 * width)
    maps = {
        name: tensor_map(index, tma_tiles[name], address, height, pitch, pitch)
        for name, (address, height, pitch) in _matrices(kind, shape, size, count, parts).items()
    }
    weights, x_tile = maps.pop("weights"), tma_tiles["x"]
    tiles = tiles_in(tiling, strip_of(kind, size), rows, outputs)
    slots = units * tiling.resident // tiling.cluster * tiling.cluster
    blocks = tiles * tiling.split if tiling.split > 1 else min(tiles, slots)
    pointers = (0, *parts[1:]) if kind == "block" else (parts[-1], 0, 0)
    layer = rows, outputs, inputs, max(BAND_BYTES // (tiling.rows * x_pitch), 1), *pointers, weights
    multiply = product_kernel.kernel(kind, dtype, size, tiling).on(index, blocks, *maps.values())
    quantize = (
        input_kernel.quantize(dtype).on(index, rows, width) if kind == "int8" and not tiling.codes else None
    )
    sizes = *batch, (pitch := outputs + 3 & -4)
    strides = row_major(sizes)

    def run(x: Tensor, bias: Tensor | None) -> Tensor:
        address, scales = x.data_ptr(), 0
        if quantize:
            buffer = allocate((rows * (x_pitch + 4),), (1,), torch.uint8)
            source, address = address, buffer.data_ptr()
            quantize(source, address, scales := address + rows * x_pitch)
        y = allocate(sizes, strides, dtype)
        given = (0, 0) if bias is None else (bias.data_ptr(), 1)
        x_map = () if tiling.codes else (tensor_map(index, x_tile, address, rows, x_bytes, x_pitch),)
        multiply(y.data_ptr(), *given, scales, address, *layer, *x_map)
        return y if pitch == outputs else y[..., :outputs].clone(memory_format=torch.contiguous_format)

    return run


def _matrices(
    kind: str, shape: tuple[int, int], size: int, count: int, parts: tuple[int, ...]
) -> dict[str, tuple[int, int, int]]:
    """The address, the rows and the bytes in a row of what each of the weight's TMA tiles is cut from."""
    if kind == "block":  # with no blocks nothing is fetched, but the description must be valid
        return {"weights": (parts[0], count * size, 2 * size) if count else (parts[1], 1, 2 * size)}
    outputs, inputs = map(padded, shape)
    pitch = inputs // {"semi": 1, "int8": 2, "int4": 4}[kind]
    positions = parts[0] + outputs * pitch if kind == "semi" else parts[1]
    found = {
        "weights": (parts[0], outputs, pitch),
        "positions": (positions, outputs // STRIP, STRIP * inputs // 8),
    }
    return found | {"scales": (parts[2], count // outputs, 4 * outputs)} if kind == "int4" else found
