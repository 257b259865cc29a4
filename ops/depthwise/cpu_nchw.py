"""The CPU's kernel for the long rows of NCHW. Each of its sums is a vector of neighbouring columns."""

import itertools
from typing import Any

from ops.backend import cpu as backend
from ops.backend.codegen.floats import widen
from ops.backend.codegen.loops import share, use_widest_vectors
from ops.backend.codegen.memory import advance, local_array
from ops.backend.codegen.staging import Scalar, staged
from ops.backend.layout import Definition
from ops.depthwise.arithmetic import (
    Form,
    Problem,
    Tiles,
    finisher,
    oriented,
    records,
    spread,
    sum_type,
    summed_rows,
)
from ops.depthwise.cpu_nhwc import rereads
from ops.depthwise.geometry import Geometry
from ops.depthwise.tiling import Tile

# The most outputs of a row that one window serves, and the elements of a window.
PANEL, WINDOW = 128, 10240


def forward(form: Form, g: Geometry, tile: Tile) -> tuple[backend.Kernel, Any]:
    across = -(-g.out_width // PANEL)
    lanes = 1 << min(tile.cols, g.out_width // across).bit_length() - 1
    fitting = (WINDOW // _pitch(form, -(-g.out_width // across)) - form.down.taps) // form.down.stride + 1
    rows = min(tile.rows, fitting // tile.unroll * tile.unroll)
    kernel = _nchw(form._replace(across=form.across._replace(outputs=1)), lanes)
    return kernel, Tiles(-(-g.out_height // rows), across, rows)


def _pitch(form: Form, outputs: int) -> int:
    """A strided vector's load reaches a little past its last lane."""
    return outputs * form.across.stride + form.across.taps - 1


@backend.kernel
def _nchw(form: Form, lanes: int) -> Definition:
    size, stride, unroll, real = form.down.taps, form.down.stride, form.down.outputs, sum_type(form.dtype)
    margin, rereading = _pitch(form, 0), rereads(form)

    @staged
    def rows_of_window(
        task: Any,
        window: Any,
        pitch: Scalar,
        channel: Scalar,
        output: Any,
        following: Any,
        sizes: list[Scalar],
    ) -> None:
        rows, cols, out_width, width = sizes
        filters = task.weight + channel * size**2
        weights = [spread((filters + tap).read(1), 1, lanes) for tap in range(size**2)]
        finish, kept = finisher(form, task, channel, 1, lanes), range(0, lanes * stride, stride)
        weight, zero = oriented(form, lambda a, b: weights[a * size + b]), lambda i, j: window.zeros(lanes)
        for step in ((rows + (unroll - 1)) // unroll).steps():
            for vector in ((cols + (lanes - 1)) // lanes).steps():
                # The last vector overlaps the one before it.
                row, col = step * unroll, (vector * lanes).at_most(cols - lanes)
                corner = window + (row * pitch + col) * stride
                # The next strip's input and output arrive while this one is computed.
                for i, j in itertools.product(range(unroll * stride), range(0, lanes * stride, lanes)):
                    (following + (row * stride + i) * width + col * stride + j).prefetch()
                for i in range(unroll):
                    (output + (row + rows + i) * out_width + col).prefetch()

                def row_at(r: int, corner: Any = corner) -> Any:
                    return lambda c: (corner + pitch * r + c).read(lanes * stride).picked(kept)

                for i, [total] in summed_rows(form.down, form.across, row_at, weight, zero, rereading):
                    (output + (row + i) * out_width + col).write(finish(total), (row + i).within(rows))

    def body(task: Problem, g: Geometry, tiles: Tiles, part: int, parts: int) -> None:
        """A strip's input is first widened into a window with its padding, so the tiles test no bounds."""
        use_widest_vectors()
        window = local_array(real, WINDOW)
        for panel in range(tiles.across):
            col, end = share(g.out_width, panel, tiles.across)
            pitch, left = (end - col) * stride + margin, col * stride - g.left
            low, high = max(-left, 0), min(g.width - left, pitch)
            for k in range((tiles.rows * stride + size - stride) * pitch):
                window[k] = 0
            for strip in range(*share(task.batch * g.channels * tiles.down, part, parts)):
                plane, down = divmod(strip, tiles.down)
                row = down * tiles.rows
                rows, top = min(tiles.rows, g.out_height - row), row * stride - g.top
                for r in range(rows * stride + size - stride):
                    line, source = (
                        advance(window, r * pitch),
                        advance(task.x, (plane * g.height + top + r) * g.width + left),
                    )
                    if 0 <= top + r < g.height:
                        for c in range(low, high):
                            line[c] = widen(source[c])
                    else:
                        for c in range(low, high):
                            line[c] = 0
                below = plane * g.height + top + rows * stride + size // 2
                following, sizes = (
                    advance(task.x, below * g.width + left),
                    (rows, end - col, g.out_width, g.width),
                )
                for target in range(plane * g.multiplier, (plane + 1) * g.multiplier):
                    output = advance(task.output, (target * g.out_height + row) * g.out_width + col)
                    channel = target % g.out_channels
                    rows_of_window((task, window, pitch, channel, output, following, sizes))

    return Definition(body, records(form.dtype, Tiles))
