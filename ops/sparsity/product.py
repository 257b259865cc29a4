"""Products with a 2:4 matrix: on the sparse tensor cores, or else with its masked dense form."""

import functools
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from ops.backend.runtime import cusparselt
from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.plans import allocator
from ops.backend.runtime.torch_private import TRACED, current_gpu, cusparselt_compress
from ops.sparsity.layout import ALGORITHMS, SIDE, padded
from ops.sparsity.matrix import REGISTERED, Matrix, sparsified

Operand = Matrix | Tensor
# The types of device that may have sparse tensor cores.
WITH_CORES = ("cuda",)


class Abilities(NamedTuple):
    """What a device's cuSPARSELt has been seen to do."""

    why_unused: str | None = None  # why it is not used
    reads_our_layout: bool = False
    adds_bias: bool = False


def product(a: Operand, b: Operand, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias`. The tensor cores take one sparse operand: if `b`, the result is column-major."""
    if isinstance(a, Matrix) and _is_fast(a, b, a.pattern.flipped):
        sparse, other, transposed = a, _dense(b), False
    elif isinstance(b, Matrix) and _is_fast(b, a, not b.pattern.flipped):
        sparse, other, transposed = b.t(), _dense(a).t(), True
    else:
        return torch.mm(_dense(a), _dense(b)) if bias is None else torch.addmm(bias, _dense(a), _dense(b))
    if is_traced(other):
        arguments = sparse.compressed(), sparse.shape[0], other, transposed, bias
        return cast(Tensor, REGISTERED.sparse24_product(*arguments))
    able, rows = abilities(other.device), sparse.shape[0]
    if bias is not None and able.adds_bias and bias.shape == ((rows,) if transposed else (rows, 1)):
        return _on_tensor_cores(sparse, other, transposed, bias, able.reads_our_layout)
    result = _on_tensor_cores(sparse, other, transposed, None, able.reads_our_layout)
    return result if bias is None else result.add_(bias)


def has_cores(sparse: Matrix) -> bool:
    """Whether its products are for the tensor cores. A trace cannot try the device, and so trusts a GPU."""
    form = sparse.forms[0]
    if type(form) in TRACED:
        return form.dtype != torch.float32 and form.device.type in WITH_CORES
    return not why_dense(form.device, form.dtype)


def why_dense(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why products there do not run on sparse tensor cores, if they do not."""
    if dtype == torch.float32:
        return "sparse tensor cores need half or bfloat16"
    return abilities(device).why_unused


@functools.cache
def abilities(device: torch.device) -> Abilities:
    if device.type != "cuda":
        return Abilities("the CPU has no sparse tensor cores")
    if absent := cusparselt.why_absent(device):
        return Abilities(absent)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "the first 2:4 product checks its result, so run one before capturing a CUDA graph"
        )
    return _probe_abilities(device)


def _probe_abilities(device: torch.device) -> Abilities:
    """The layout is private to NVIDIA, and a wrong one gives wrong products with no error."""
    # Products of small integers are exact.
    draw = functools.partial(
        torch.randint, 1, 5, generator=torch.Generator(device).manual_seed(0), dtype=torch.half, device=device
    )
    matrix, dense, bias = sparsified(draw([256, 128]), ALGORITHMS[""], False), draw([128, 16]), draw([256])
    expected = (matrix.dense()[:, :, None] * dense).sum(1).t()
    try:
        for ours in (True, False):
            if torch.equal(_on_tensor_cores(matrix, dense, True, None, ours), expected):
                biased = _on_tensor_cores(matrix, dense, True, bias, ours)
                return Abilities(None, ours, adds_bias=torch.equal(biased, expected + bias))
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError) as error:
        return Abilities(f"cuSPARSELt does not work here ({error})")
    return Abilities("cuSPARSELt gave a wrong product")


def _is_fast(sparse: Matrix, other: Operand, flipped: bool) -> bool:
    return (
        (sparse.pattern.two_way or not flipped)
        and 0 not in (*sparse.shape, *other.shape)
        and has_cores(sparse)
    )


def _dense(operand: Operand) -> Tensor:
    """Laid out as the dense twin would be, so that torch takes the same path."""
    if not isinstance(operand, Matrix):
        return operand
    return operand.t().dense().t() if operand.pattern.flipped else operand.dense()


def _on_tensor_cores(
    sparse: Matrix, dense: Tensor, transposed: bool, bias: Tensor | None, our_layout: bool
) -> Tensor:
    """`sparse @ dense`, or its transpose in the same memory. A bias has an entry for each row of `sparse`."""
    device, (rows, depth), cols = dense.device, sparse.shape, dense.shape[1]
    if (index := dense.get_device()) >= 0 and index != current_gpu():
        with torch.cuda.device(index):
            return _on_tensor_cores(sparse, dense, transposed, bias, our_layout)
    m, k, n = padded(rows), padded(depth), cols + 7 & -8
    compressed = sparse.compressed() if our_layout else _recompressed(sparse)
    dense, pitch, column_major = _fitted(dense, k, n)
    bias = None if bias is None else _aligned(bias, m)

    result = allocator(device)(*(((n, m), (1, n)) if transposed else ((m, n), (n, 1))), dense.dtype)
    plan = cusparselt.plan(
        index, dense.dtype, cusparselt.Sizes(m, k, n, pitch, column_major), bias is not None
    )
    plan(compressed.data_ptr(), dense.data_ptr(), result.data_ptr(), 0 if bias is None else bias.data_ptr())
    if (m, n) == (rows, cols):
        return result
    return (result[:cols, :rows] if transposed else result[:rows, :cols]).clone()


def _fitted(dense: Tensor, k: int, n: int) -> tuple[Tensor, int, bool]:
    """The operand at that size, its pitch, and whether it is column-major. It is copied only if need be."""
    down, across = dense.stride()
    column_major = down == 1 and across != 1
    pitch, step, least = (across, down, k) if column_major else (down, across, n)
    aligned = not (pitch % 8 or dense.data_ptr() % cusparselt.ALIGNMENT)
    if dense.shape == (k, n) and step == 1 and pitch >= least and aligned:
        return dense, pitch, column_major
    copy = dense.new_zeros(n, k).t() if column_major else dense.new_zeros(k, n)
    copy[: len(dense), : dense.shape[1]] = dense
    return copy, least, column_major


def _aligned(bias: Tensor, length: int) -> Tensor:
    if bias.numel() == length and bias.is_contiguous() and not bias.data_ptr() % cusparselt.ALIGNMENT:
        return bias
    return torch.cat([bias.flatten(), bias.new_zeros(length - bias.numel())])


def _recompressed(sparse: Matrix) -> Tensor:
    rows, cols = sparse.shape
    return cusparselt_compress(
        functional.pad(sparse.dense(), (0, -cols % SIDE, 0, -rows % SIDE)).contiguous()
    )
