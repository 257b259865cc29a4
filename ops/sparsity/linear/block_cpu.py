"""The CPU kernel of block-sparse layers."""

import ctypes
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ops.backend import cpu as backend
from ops.backend.codegen.loops import share, use_widest_vectors
from ops.backend.codegen.staging import Reals, Scalar, staged
from ops.backend.layout import Definition, Pointer, record
from ops.sparsity.linear.stored import Stored, damaged

# Products that make a thread worth its start.
GRAIN = 1 << 17
# The rows of a tile, which with their vectors nearly fill the registers, and the rows that L2 holds.
TILE_ROWS, PANEL_ROWS = 6, 48


class Problem(NamedTuple):
    x: Pointer
    bias: Pointer
    output: Pointer
    values: Pointer
    starts: Pointer
    columns: Pointer
    refused: Pointer  # set if an index, which may have come from a file, is out of range
    blocks: int
    rows: int
    inputs: int
    outputs: int
    size: int


def linear(x: Tensor, stored: Stored, bias: Tensor | None) -> Tensor:
    outputs, size, rows = stored.shape[0], stored.size, len(x)
    wide, output = _padded(x, size), x.new_empty(rows, -(-outputs // size) * size)
    start = wide.new_zeros(output.shape[1]) if bias is None else _padded(bias, size)
    lanes = math.gcd(size, 16)
    vectors = math.gcd(size // lanes, 4 if backend.has_avx512() or rows < 3 else 1)
    kernel = _block(x.dtype, lanes, vectors, 1 if rows < 3 else TILE_ROWS)
    addresses = [tensor.data_ptr() for tensor in (wide, start, output, *stored.parts)]
    parts = backend.count_parts(rows * stored.parts[0].numel(), GRAIN)
    refused, blocks = ctypes.c_int64(), stored.parts[2].numel()
    kernel(parts, *addresses, ctypes.addressof(refused), blocks, rows, wide.shape[1], output.shape[1], size)
    if refused:
        raise damaged("it has a block out of range")
    return output if output.shape[1] == outputs else output[:, :outputs].clone()


def _padded(tensor: Tensor, size: int) -> Tensor:
    missing = -tensor.shape[-1] % size
    return (functional.pad(tensor, (0, missing)) if missing else tensor).float().contiguous()


@backend.kernel
def _block(dtype: torch.dtype, lanes: int, vectors: int, tile_rows: int) -> Definition:
    width = lanes * vectors

    @staged
    def tile(task: Any, row: Scalar, strip: Scalar, within: Scalar, first: Scalar, count: Scalar) -> None:
        """A block's row is a vector of outputs, so each input is one broadcast and sums never cross lanes."""
        rows = [(row + i).at_most(task.rows - 1) for i in range(tile_rows)]  # the last row may be done again
        places = [strip * task.size + within + j for j in range(0, width, lanes)]

        def add_block(number: Scalar, sums: list[Reals]) -> list[Reals]:
            x = task.x + (task.columns + first + number).integer() * task.size
            block = task.values + (first + number) * task.size * task.size + within

            def add_input(k: Scalar, sums: list[Reals]) -> list[Reals]:
                weights = [(block + k * task.size + j).read(lanes) for j in range(0, width, lanes)]
                inputs = [(x + i * task.inputs + k).read(1).picked([0] * lanes) for i in rows]
                pairs = ((value, weight) for value in inputs for weight in weights)
                return [
                    value.muladd(weight, total) for (value, weight), total in zip(pairs, sums, strict=True)
                ]

            return task.size.folded(add_input, sums)  # type: ignore[no-any-return]

        sums = iter(count.folded(add_block, [(task.bias + j).read(lanes) for _ in rows for j in places]))
        for i in rows:
            for j in places:
                (task.output + i * task.outputs + j).write(next(sums))

    def body(task: Problem, part: int, parts: int) -> None:
        """A thread takes a strip of outputs for a panel of rows, and so reads the strip's blocks from L2."""
        use_widest_vectors()
        strips, across = task.outputs // task.size, task.inputs // task.size
        for job in range(*share(strips * -(-task.rows // PANEL_ROWS), part, parts)):
            panel, strip = divmod(job, strips)
            first, stop = task.starts[strip], task.starts[strip + 1]
            sound = 0 <= first <= stop <= task.blocks
            for number in range(first, stop if sound else first):
                sound &= 0 <= task.columns[number] < across
            if not sound:
                task.refused[0] = 1
                return
            for within in range(0, task.size, width):
                for row in range(panel * PANEL_ROWS, min((panel + 1) * PANEL_ROWS, task.rows), tile_rows):
                    tile((task, row, strip, within, first, stop - first))

    floats, indices = (
        dict.fromkeys(("x", "bias"), torch.float32),
        dict.fromkeys(("starts", "columns", "refused"), torch.int64),
    )
    return Definition(body, [record(Problem, output=dtype, values=dtype, **floats, **indices)])
