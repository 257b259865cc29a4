"""The public functions and their argument checks."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from ops.backend.runtime.checks import dense, one_of, real
from ops.backend.runtime.graphs import as_one_node
from ops.backend.runtime.torch_private import TRACED, in_forward_ad
from ops.sparsity import matrix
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

    With `gelu`, the result is GELU of that, which a GPU computes in the same pass.
    """
    backward = MODES[one_of("gradient", gradient, MODES)]
    if not one_of("gelu", gelu, (False, True)):
        return _sparsify(x, _rule(algo, backend), backward)
    if isinstance(x, Sparse24Tensor) or not matrix.kernels(_checked(x)).fuses(x):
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
    if not isinstance(pattern, Sparse24Tensor):
        raise ValueError(f"pattern must be a Sparse24Tensor, not {type(pattern).__name__}")
    backward, held = MODES[one_of("gradient", gradient, MODES)], pattern.matrix.pattern
    stays_dense = one_of("backend", backend, ("", *BACKENDS, "dense")) == "dense" or out_dense
    x = _checked(x.to_dense() if isinstance(x, Sparse24Tensor) else x, held.masks.device)
    if x.shape != held.shape:
        raise ValueError(f"x has the shape {list(x.shape)}, but pattern has {list(held.shape)}")
    if stays_dense:
        return _recorded(x, functools.partial(matrix.masked, held), held, backward._replace(sparse=False))
    both = torch.is_grad_enabled()
    return _recorded(x, lambda x: matrix.under(held, x, both), held, backward)


@as_one_node
def sparse24_largest_mask_2d(x: Tensor) -> Tensor:
    """The default algorithm's mask, as zeros and ones in the dtype of `x`. It has no gradient."""
    x = _checked(x).detach().resolve_neg()
    ones = x.new_ones(x.shape[1]).expand(x.shape)
    return matrix.masked(matrix.pattern_of(x, ALGORITHMS[""]), ones)


def _rule(algo: str, backend: str) -> Rule:
    one_of("backend", backend, BACKENDS)
    return ALGORITHMS[one_of("algo", algo, ALGORITHMS)]


def _sparsify(x: Tensor, rule: Rule, backward: Backward, *step: str) -> Sparse24Tensor:
    if isinstance(x, Sparse24Tensor):
        return x
    both = torch.is_grad_enabled()  # without a backward pass, the transpose is made only if it is asked for
    result = _recorded(_checked(x), lambda x: matrix.sparsified(x, rule, both, *step), None, backward)
    return cast(Sparse24Tensor, result)


def _recorded(x: Tensor, run: Callable[[Tensor], Any], pattern: Any, backward: Backward) -> Tensor:
    x = x.resolve_neg()
    if not (x.requires_grad and torch.is_grad_enabled()) and not in_forward_ad():
        return wrapped(run(x))
    # No product comes before a leaf, and optimisers need its gradient dense.
    if x.is_leaf or (type(x) in TRACED and not accepts_sparse_gradient(x.grad_fn)):
        backward = backward._replace(sparse=False)
    return cast(Tensor, Sparsify.apply(x, run, pattern, backward))


def _checked(x: Tensor, device: torch.device | None = None) -> Tensor:
    dense("x", x.detach() if getattr(x, "requires_grad", False) else x, matrix.DTYPES, traceable=True)
    shape = x.shape
    if len(shape) != 2 or shape[0] > MOST_SIDE or shape[1] > MOST_SIDE:
        raise ValueError(f"x must be a matrix with sides of at most 2^30, not of the shape {list(shape)}")
    if device is not None and x.device != device:
        raise ValueError(f"x is on {x.device}, but pattern is on {device}")
    return x
