"""A 2:4 matrix's storage, and the kernels' calls. Nothing here knows of autograd.

In a trace, each call is left to one of the operators in registered.py, which makes it when the graph runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ops.backend.runtime.checks import kernels_for
from ops.backend.runtime.graphs import is_traced
from ops.backend.runtime.torch_private import TRACED, same_tensor
from ops.sparsity.layout import Rule, compressed_length, padded, values_in

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MASKING = (0.0, 1.0)
REGISTERED = torch.ops.opsweep


class Pattern(NamedTuple):
    masks: Tensor
    rows: int
    cols: int
    two_way: bool  # whether the columns are 2:4 as well
    flipped: bool = False  # whether this stands for the transpose of what the other fields describe
    straight_through: bool = False  # whether a gradient is wanted at the pruned elements too

    @property
    def shape(self) -> tuple[int, int]:
        return (self.cols, self.rows) if self.flipped else (self.rows, self.cols)

    def t(self) -> "Pattern":
        return Pattern(
            self.masks, self.rows, self.cols, self.two_way, not self.flipped, self.straight_through
        )

    def same_as(self, other: "Pattern") -> bool:
        return self.flipped == other.flipped and (
            self.masks is other.masks or same_tensor(self.masks, other.masks)
        )


class Matrix(NamedTuple):
    """Values under a pattern. `forms` is shared with its transposes.

    In float it holds the masked dense matrix, which is what products read there. Otherwise it holds the
    compressed matrix, and then its transpose once that has been made.
    """

    pattern: Pattern
    forms: list[Tensor]

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.forms[0].dtype

    @property
    def device(self) -> torch.device:
        return self.forms[0].device

    def t(self) -> "Matrix":
        return Matrix(self.pattern.t(), self.forms)

    def compressed(self) -> Tensor:
        if self.pattern.flipped and len(self.forms) == 1:
            forms = under(self.pattern.t(), self.t().dense(), both=True).forms
            if type(forms[1]) in TRACED:  # a graph cannot give its input another part
                return forms[1]
            self.forms[:] = forms
        return self.forms[self.pattern.flipped]

    def dense(self) -> Tensor:
        """It may be column-major, and in float it is not a copy."""
        if self.dtype == torch.float32:
            return self.forms[0].t() if self.pattern.flipped else self.forms[0]
        if self.pattern.flipped and len(self.forms) == 1:
            return self.t().dense().t()
        if is_traced(self.forms[0]):
            return cast(Tensor, REGISTERED.sparse24_expand(self.compressed(), *self.shape))
        result = self.forms[0].new_empty(self.shape)
        if result.numel():
            kernels(result).expand(self.compressed(), result)
        return result


def has_right_parts(held: Matrix) -> bool:
    (masks, rows, cols, *_), forms = held
    size = (rows, cols) if held.dtype == torch.float32 else (compressed_length(rows, cols),)
    parts = {(one.shape, one.dtype, one.device, one.is_contiguous()) for one in forms}
    has_masks = (masks.shape, masks.dtype) == ((padded(rows) // 8, padded(cols) // 4), torch.int32)
    return (
        has_masks
        and masks.is_contiguous()
        and held.dtype in DTYPES
        and parts == {(size, held.dtype, masks.device, True)}
    )


def kernels(x: Tensor) -> Any:
    return kernels_for("ops.sparsity", x.device)


def pattern_of(x: Tensor, rule: Rule) -> Pattern:
    if is_traced(x):
        return _pattern(REGISTERED.sparse24_choose(x, *rule), x, rule)
    pattern = _blank_pattern(x, rule)
    if x.numel():
        kernels(x).choose(x, pattern.masks, rule)
    return pattern


def sparsified(x: Tensor, rule: Rule, both: bool, *step: Any) -> Matrix:
    """`both` asks for the transpose too. `step` ends the arguments of a `compress` that `fuses`."""
    if x.dtype == torch.float32:
        return under(pattern_of(x, rule), x, both)
    if is_traced(x):
        masks, *forms = REGISTERED.sparse24_sparsify(x, *rule, both and rule.order != "rows", *step or [""])
        return Matrix(_pattern(masks, x, rule), forms)
    return _compressed(_blank_pattern(x, rule), x, rule, both, step)


def under(pattern: Pattern, x: Tensor, both: bool, *step: Any) -> Matrix:
    if pattern.flipped:
        return under(pattern.t(), x.t(), True, *step).t()
    if x.dtype == torch.float32:
        return Matrix(pattern, [masked(pattern, x)])
    if is_traced(x):
        forms = REGISTERED.sparse24_compress(x, pattern.masks, both and pattern.two_way, *step or ["", None])
        return Matrix(pattern, forms)
    return _compressed(pattern, x, None, both, step)


def masked(pattern: Pattern, x: Tensor, factors: tuple[float, float] = MASKING) -> Tensor:
    """A row-major tensor. The factors are those of the pruned elements and of the kept ones."""
    if is_traced(x):
        return cast(Tensor, REGISTERED.sparse24_apply(x, pattern.masks, pattern.flipped, *factors))
    result = x.new_empty(x.shape)
    if x.numel():
        source, target = (x.t(), result.t()) if pattern.flipped else (x, result)
        kernels(x).apply(source, pattern.masks, target, factors)
    return result


def mapped(function: Callable[..., Tensor], matrices: Sequence[Matrix]) -> Matrix:
    """`function` of the values of matrices of one pattern and dtype. It must take zeros to zero."""

    def of_forms(first: Tensor, *others: Tensor) -> Tensor:
        if first.dtype == torch.float32:
            return function(first, *others)
        values = values_in(first.shape[0])
        if type(first) in TRACED:  # no two positions read as a NaN or a subnormal, which a copy might change
            return torch.cat([function(*(form[:values] for form in (first, *others))), first[values:]])
        result = torch.empty_like(first)
        function(first[:values], *(other[:values] for other in others), out=result[:values])
        result[values:] = first[values:]
        return result

    forms = zip(*(matrix.forms for matrix in matrices), strict=False)
    pattern = next((one.pattern for one in matrices if one.pattern.straight_through), matrices[0].pattern)
    return Matrix(pattern, [of_forms(*alike) for alike in forms])


def _pattern(masks: Tensor, x: Tensor, rule: Rule) -> Pattern:
    rows, cols = x.shape
    return Pattern(masks, rows, cols, two_way=rule.order != "rows")


def _blank_pattern(x: Tensor, rule: Rule) -> Pattern:
    rows, cols = x.shape
    return _pattern(x.new_empty(padded(rows) // 8, padded(cols) // 4, dtype=torch.int32), x, rule)


def _compressed(pattern: Pattern, x: Tensor, rule: Rule | None, both: bool, step: Sequence[Any]) -> Matrix:
    plain = x.new_empty(compressed_length(*x.shape))
    transposed = torch.empty_like(plain) if both and pattern.two_way else None
    if x.numel():
        kernels(x).compress(x, pattern.masks, rule, plain, transposed, *step)
    return Matrix(pattern, [plain] if transposed is None else [plain, transposed])
