"""Launches the CPU kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from ops.backend import cpu as backend
from ops.sparsity.layout import padded
from ops.sparsity.linear import block_cpu, semi_kernel
from ops.sparsity.linear.semi_kernel import BAND, STEP, Form
from ops.sparsity.linear.stored import Stored

# Products that make a thread worth its start.
GRAIN = 1 << 18
# For more rows than this, the weight is restored a panel at a time.
MOST_DIRECT_ROWS = 12
# A panel this small stays in the cache. But torch packs the input for each, so many rows get more outputs.
PANEL_BYTES, MOST_PANEL_OUTPUTS = 4 << 20, 1024


def linear(x: Tensor, stored: Stored, bias: Tensor | None) -> Tensor:
    """No side is 0."""
    return (block_cpu.linear if stored.kind == "block" else _semi_linear)(x.resolve_neg(), stored, bias)


def _semi_linear(x: Tensor, stored: Stored, bias: Tensor | None) -> Tensor:
    """Few rows read the compressed weight, and many go through torch's own product."""
    (rows, inputs), outputs, dtype = x.shape, stored.shape[0], stored.dtype
    form, width = Form(stored.kind, dtype, stored.size % STEP == 0), padded(inputs)
    is_direct = rows <= MOST_DIRECT_ROWS
    is_narrow = not is_direct and dtype == torch.bfloat16 and backend.multiplies_bfloat16()
    x, dealt = x.contiguous(), x.new_empty(rows, width, dtype=dtype if is_narrow else torch.float32)
    semi_kernel.deal(dtype, dealt.dtype, stored.kind == "int8")(
        backend.count_parts(rows * width, GRAIN // 8), x.data_ptr(), dealt.data_ptr(), rows, inputs, width
    )

    parts, runs = backend.count_parts(rows * width * outputs, GRAIN), 0
    if stored.kind == "semi":
        planes = stored.parts[0]
        low, plane_bytes = planes.data_ptr(), 2 * planes.shape[1]
        pointers = low, low + plane_bytes, low + padded(outputs) * width, 0, 0
    else:
        codes, positions, scales = stored.parts
        scratch = scales.new_empty(parts * (runs := scales.shape[0]) * BAND)
        pointers = codes.data_ptr(), 0, positions.data_ptr(), scales.data_ptr(), scratch.data_ptr()
    weight, output = (*pointers, width, padded(outputs), runs, stored.size), x.new_empty(rows, outputs)

    if is_direct:
        bias = None if bias is None else bias.resolve_neg().contiguous()
        task = dealt.data_ptr(), 0 if bias is None else bias.data_ptr(), output.data_ptr(), bias is not None
        semi_kernel.multiply(form, rows if rows < 3 else 4)(parts, *weight, *task, rows, outputs)
        return output
    height = max(PANEL_BYTES // (width * dealt.itemsize), min(2 * rows, MOST_PANEL_OUTPUTS))
    panel = dealt.new_empty(padded(min(height, outputs)), width)
    bias = None if bias is None else bias.to(dealt.dtype)
    for start in range(0, outputs, len(panel)):
        stop = min(start + len(panel), outputs)
        bands = -(-(stop - start) // BAND)
        semi_kernel.restore(form, panel.dtype)(parts, *weight, panel.data_ptr(), start // BAND, bands)
        output[:, start:stop] = functional.linear(
            dealt, panel[: stop - start], None if bias is None else bias[start:stop]
        )
    return output
