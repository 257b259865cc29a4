"""Chooses among the CPU's kernels, and has the general one."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ops.backend import cpu as backend
from ops.backend.codegen.loops import share
from ops.backend.layout import Definition
from ops.backend.runtime.plans import allocator
from ops.depthwise import cpu_blocks, cpu_nchw, cpu_nhwc
from ops.depthwise.arithmetic import Problem, form_of, records, sum_dtype, sum_type, write_one_output
from ops.depthwise.geometry import Geometry
from ops.depthwise.options import Stages, TapSums
from ops.depthwise.tiling import Tile, cpu_tile, cpu_weight_tile, has_long_rows, is_read_in_place, why_general

# Products that make a thread worth its start.
GRAIN = 1 << 18


def launcher(
    dtype: torch.dtype,
    device: torch.device,
    g: Geometry,
    stages: Stages,
    asked: Tile,
    batch: int,
    misalignment: int,
) -> Callable[..., None]:
    """Returns a function of the five addresses of `Problem`."""
    kernel: Callable[..., None]
    fields: tuple[int, ...] = ()
    if why_general(g):
        kernel = _general(dtype)
    else:
        tile = asked.replacing(cpu_tile(g, dtype, backend.has_avx512())).upsampled(g)
        family = cpu_nhwc if is_read_in_place(g) else cpu_nchw if has_long_rows(g) else cpu_blocks
        kernel, fields = family.forward(form_of(dtype, g, tile, stages.activation), g, tile)
    fields, work = (batch, *stages.flags(), *g, *fields), _work(g, batch)
    return lambda *addresses: kernel(backend.count_parts(work, GRAIN), *addresses, *fields)


def weight_launcher(
    dtype: torch.dtype,
    device: torch.device,
    g: Geometry,
    wanted: TapSums,
    asked: Tile,
    batch: int,
    misalignment: int,
) -> Callable[[int, int, Tensor, Tensor], None]:
    """As on CUDA."""
    tile = asked.replacing(cpu_weight_tile(g, dtype, backend.has_avx512()))
    kernel, fields, lanes = (cpu_nhwc if is_read_in_place(g) else cpu_blocks).of_weight(
        form_of(dtype, g, tile), g, tile
    )
    fields, work = (batch, *g, *fields), _work(g, batch)
    blocks, rows = -(-g.channels // lanes), g.filter_height * g.filter_width + 1
    size, empty, real = blocks * rows * lanes, allocator(device), sum_dtype(dtype)
    # The last vector overlaps the one before it.
    last, repeated = (blocks - 1) * lanes, blocks * lanes - max(g.channels, lanes)

    def run(x: int, gradient: int, of_taps: Tensor, of_gradient: Tensor) -> None:
        parts = backend.count_parts(work, GRAIN)
        each = empty((parts, blocks, rows, lanes), (size, rows * lanes, lanes, 1), real).zero_()
        kernel(parts, x, gradient, each.data_ptr(), *fields)
        sums = each.sum(0).transpose(0, 1).flatten(1)
        if repeated:
            sums = torch.cat([sums[:, :last], sums[:, last + repeated :]], 1)
        taps = of_taps.view(-1, g.channels) if wanted.taps_first else of_taps.view(g.channels, -1).t()
        taps.copy_(sums[:-1, : g.channels])
        of_gradient.copy_(sums[-1, : g.channels])

    return run


def _work(g: Geometry, batch: int) -> int:
    return math.prod(g.output_shape(batch)) * g.filter_height * g.filter_width


@backend.kernel
def _general(dtype: torch.dtype) -> Definition:
    real = sum_type(dtype)

    def body(task: Problem, g: Geometry, part: int, parts: int) -> None:
        for index in range(*share(task.batch * g.out_channels * g.out_height * g.out_width, part, parts)):
            write_one_output(task, g, index, real)

    return Definition(body, records(dtype))
