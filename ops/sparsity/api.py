"""The public functions and their argument checks."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.nn import functional

from ops.backend.runtime.checks import dense, one_of, real
from ops.backend.runtime.graphs import as_one_node
from ops.backend.runtime.torch_private import TRACED, in_forward_ad
from ops.sparsity import exported, matrix
from ops.sparsity.gradients import MODES, Backward, Sparsify, accepts_sparse_gradient
from ops.sparsity.layout import ALGORITHMS, Rule
from ops.sparsity.tensor import Sparse24Tensor, wrapped

BACKENDS = ("cutlass", "cusparselt")
# Kernels count rows and columns in 32 bits.
MOST_SIDE = 2**30


@as_one_node
def sparsify24(
    x: Tensor, algo: str = "", gradient: str = "24sparse", backend: str = "cutlass", *, gelu: bool = False
) -> Sparse24Tensor:
    """Keeps at most two of every four neighbours, in the rows of `x` and in its columns.

    The rows of a tensor of any other rank are those of its last dimension. With `gelu`, the result is GELU
    of that, which a GPU computes in the same pass.
    """
    backward = MODES[one_of("gradient", gradient, MODES)]
    if not one_of("gelu", gelu, (False, True)):
        return _sparsify(x, _rule(algo, backend), backward)
    if isinstance(x, Sparse24Tensor) or backward.factors != matrix.MASKING or not _fuses(_rows(x)):
        return cast(Sparse24Tensor, functional.gelu(_sparsify(x, _rule(algo, backend), backward)))
    return _sparsify(x, _rule(algo, backend), backward._replace(through_gelu=True), "gelu")


@as_one_node
def sparsify24_ste(
    x: Tensor, algo: str = "", backend: str = "cutlass", bw_mul0: float = 1.0, bw_mul1: float = 1.0
) -> Sparse24Tensor:
    """`sparsify24`, whose gradient is scaled by `bw_mul0` where pruned and by `bw_mul1` where kept."""
    factors = real("bw_mul0", bw_mul0), real("bw_mul1", bw_mul1)
    return _sparsify(x, _rule(algo, backend), Backward(False, factors))


@as_one_node
def sparsify24_like(
    x: Tensor, pattern: Tensor, gradient: str = "24sparse", backend: str = "", out_dense: bool | None = None
) -> Tensor:
    """`x` under the mask of `pattern`: a `Sparse24Tensor`, or with `out_dense` a row-major dense tensor."""
    if is_exporting() and not isinstance(pattern, Sparse24Tensor):
        return exported.masked(
            x, exported.kept_by(pattern), MODES[one_of("gradient", gradient, MODES)].factors
        )
    if not isinstance(pattern, Sparse24Tensor):
        raise ValueError(f"pattern must be a Sparse24Tensor, not {type(pattern).__name__}")
    backward, held = MODES[one_of("gradient", gradient, MODES)], pattern.matrix.pattern
    stays_dense = one_of("backend", backend, ("", *BACKENDS, "dense")) == "dense" or out_dense
    rows = _rows(x.to_dense() if isinstance(x, Sparse24Tensor) else x, held.masks.device)
    if x.shape != pattern.shape:
        raise ValueError(f"x has the shape {list(x.shape)}, but pattern has {list(pattern.shape)}")
    if stays_dense:
        result = recorded(rows, functools.partial(matrix.masked, held), held, backward._replace(sparse=False))
    else:
        result = recorded(
            rows, functools.partial(matrix.under, held, both=torch.is_grad_enabled()), held, backward
        )
    return _shaped_as(x, result)


@as_one_node
def sparse24_largest_mask_2d(x: Tensor) -> Tensor:
    """The default algorithm's mask, as zeros and ones in the dtype of `x`. It has no gradient."""
    rows = _rows(x).detach().resolve_neg()
    ones = rows.new_ones(rows.shape[1]).expand(rows.shape)
    return _shaped_as(x, matrix.masked(matrix.pattern_of(rows, ALGORITHMS[""]), ones))


def _rule(algo: str, backend: str) -> Rule:
    one_of("backend", backend, BACKENDS)
    return ALGORITHMS[one_of("algo", algo, ALGORITHMS)]


def _sparsify(x: Tensor, rule: Rule, backward: Backward, *step: str) -> Sparse24Tensor:
    if isinstance(x, Sparse24Tensor):
        return x
    if is_exporting():
        mask = exported.kept(_rows(x), rule).view(x.shape)
        return cast(Sparse24Tensor, exported.masked(x, mask, backward.factors))
    both = torch.is_grad_enabled()  # without a backward pass, the transpose is made only if it is asked for
    result = recorded(_rows(x), lambda x: matrix.sparsified(x, rule, both, *step), None, backward)
    return cast(Sparse24Tensor, _shaped_as(x, result))


def _fuses(x: Tensor) -> bool:
    return not (x.is_meta or is_exporting()) and bool(matrix.kernels(x).fuses(x))


def _shaped_as(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.ndim == 2 else rows.view(x.shape)


def recorded(x: Tensor, run: Callable[[Tensor], Any], pattern: Any, backward: Backward) -> Tensor:
    x = x.resolve_neg()
    if not (x.requires_grad and torch.is_grad_enabled()) and not in_forward_ad():
        return wrapped(run(x))
    # No product comes before a leaf, and optimisers need its gradient dense.
    if x.is_leaf or (type(x) in TRACED and not accepts_sparse_gradient(x.grad_fn)):
        backward = backward._replace(sparse=False)
    return cast(Tensor, Sparsify.apply(x, run, pattern, backward))


def _rows(x: Tensor, device: torch.device | None = None) -> Tensor:
    dense("x", x.detach() if getattr(x, "requires_grad", False) else x, matrix.DTYPES, traceable=True)
    shape = x.shape
    if not shape or (rows := math.prod(shape[:-1])) > MOST_SIDE or shape[-1] > MOST_SIDE:
        raise ValueError(f"x must have rows and columns, at most 2^30 of each, not the shape {list(shape)}")
    if device is not None and x.device != device:
        raise ValueError(f"x is on {x.device}, but pattern is on {device}")
    return x if len(shape) == 2 else x.reshape(rows, shape[-1])
