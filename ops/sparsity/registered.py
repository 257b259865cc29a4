"""The kernels and the sparse product as torch's operators, which stand for them in a trace.

They take and give plain tensors, and have no gradients: autograd records the `Sparse24Tensor` around them.
"""

import torch
from torch import Tensor

from ops.backend.runtime.graphs import operator_kernel
from ops.sparsity import matrix, product
from ops.sparsity.layout import SIDE, Rule, compressed_length
from ops.sparsity.matrix import Matrix, Pattern


@torch.library.custom_op("opsweep::sparse24_choose", mutates_args=())
@operator_kernel
def choose(x: Tensor, order: str, absolute: bool) -> Tensor:
    return matrix.pattern_of(x, Rule(order, absolute)).masks


@torch.library.custom_op("opsweep::sparse24_sparsify", mutates_args=())
@operator_kernel
def sparsify(x: Tensor, order: str, absolute: bool, both: bool, step: str) -> list[Tensor]:
    """The masks, and then the forms."""
    held = matrix.sparsified(x, Rule(order, absolute), both, *[step] * bool(step))
    return [held.pattern.masks, *held.forms]


@torch.library.custom_op("opsweep::sparse24_compress", mutates_args=())
@operator_kernel
def compress(x: Tensor, masks: Tensor, both: bool, step: str, saved: Tensor | None) -> list[Tensor]:
    return matrix.under(_pattern(masks, x), x, both, *(step, saved) * bool(step)).forms


@torch.library.custom_op("opsweep::sparse24_apply", mutates_args=())
@operator_kernel
def apply(x: Tensor, masks: Tensor, flipped: bool, pruned: float, kept: float) -> Tensor:
    return matrix.masked(_pattern(masks, x.t()).t() if flipped else _pattern(masks, x), x, (pruned, kept))


@torch.library.custom_op("opsweep::sparse24_expand", mutates_args=())
@operator_kernel
def expand(form: Tensor, rows: int, cols: int) -> Tensor:
    return _matrix(form, rows, cols).dense()


@torch.library.custom_op("opsweep::sparse24_product", mutates_args=())
@operator_kernel
def multiply(form: Tensor, rows: int, dense: Tensor, transposed: bool, bias: Tensor | None) -> Tensor:
    """`sparse @ dense`, or its transpose, plus `bias`. Its strides hold also where the product falls back."""
    sparse = _matrix(form, rows, len(dense))
    a, b = (dense.t(), sparse.t()) if transposed else (sparse, dense)
    result = product.product(a, b, bias)
    return result.t().contiguous().t() if transposed else result.contiguous()


def _pattern(masks: Tensor, x: Tensor) -> Pattern:
    rows, cols = x.shape
    return Pattern(masks, rows, cols, two_way=True)


def _matrix(form: Tensor, rows: int, cols: int) -> Matrix:
    """A compressed form holds its own positions, so nothing reads the masks."""
    return Matrix(Pattern(form, rows, cols, two_way=False), [form])


def _blocks(x: Tensor) -> tuple[int, int]:
    """`padded` works on bits, which symbolic sizes cannot follow."""
    down, across = ((side + SIDE - 1) // SIDE for side in x.shape)
    return down, across


def _fake_masks(x: Tensor) -> Tensor:
    down, across = _blocks(x)
    return x.new_empty(down * (SIDE // 8), across * (SIDE // 4), dtype=torch.int32)


def _fake_forms(x: Tensor, both: bool) -> list[Tensor]:
    down, across = _blocks(x)
    return [x.new_empty(down * across * compressed_length(SIDE, SIDE)) for _ in range(1 + both)]


@multiply.register_fake
def _(form: Tensor, rows: int, dense: Tensor, transposed: bool, bias: Tensor | None) -> Tensor:
    result = dense.new_empty(rows, dense.shape[1])
    return result.t() if transposed else result


choose.register_fake(lambda x, order, absolute: _fake_masks(x))
sparsify.register_fake(lambda x, order, absolute, both, step: [_fake_masks(x), *_fake_forms(x, both)])
compress.register_fake(lambda x, masks, both, step, saved: _fake_forms(x, both))
apply.register_fake(lambda x, masks, flipped, pruned, kept: x.new_empty(x.shape))
expand.register_fake(lambda form, rows, cols: form.new_empty(rows, cols))
