"""The tensor that stands for a converted layer's weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops.backend.runtime.torch_private import (
    make_wrapper_subclass,
    refuse_as_data_of_others,
    torch_function,
    tree_leaves,
)
from ops.sparsity.linear import formats
from ops.sparsity.linear.formats import FORMATS
from ops.sparsity.linear.stored import Stored, damaged
from ops.sparsity.matrix import DTYPES

# What stands for torch's functions and for its operators. operations.py fills them.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Tensor]] = {}


class SparseWeight(Tensor):
    """It has the dense weight's shape and dtype, and serves `linear`. It is frozen."""

    kind: str
    run: int  # `Stored.size`
    is_transposed = False  # it has a column for each output, and serves `addmm`

    @staticmethod
    def __new__(cls, stored: Stored, *, is_transposed: bool = False) -> "SparseWeight":
        weight: SparseWeight = make_wrapper_subclass(
            cls,
            stored.shape[:: -1 if is_transposed else 1],
            dtype=stored.dtype,
            device=stored.parts[0].device,
        )
        return weight

    def __init__(self, stored: Stored, *, is_transposed: bool = False) -> None:
        self.kind, self.run, self.is_transposed = stored.kind, stored.size, is_transposed
        for name, part in zip(FORMATS[stored.kind].parts, stored.parts, strict=True):
            setattr(self, name, part)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The kernels trust the parts' sizes, and their indices."""
        vars(self).update(state)
        check_sizes(self)
        formats.mark_unvalidated(self.stored)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SparseWeight({self.description}, shape={list(self.shape)}, dtype={self.dtype})"

    @property
    def description(self) -> str:
        words = {
            "semi": "2:4",
            "block": "blocks of {0}x{0}",
            "int8": "2:4 int8",
            "int4": "2:4 int4 in groups of {0}",
        }
        return words[self.kind].format(self.run)

    @property
    def stored(self) -> Stored:
        (rows, cols), parts = self.shape, tuple(getattr(self, name) for name in FORMATS[self.kind].parts)
        return Stored(
            self.kind, (cols, rows) if self.is_transposed else (rows, cols), self.dtype, self.run, parts
        )

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self.stored.parts)

    def to_dense(self) -> Tensor:  # type: ignore[override]
        dense = FORMATS[self.kind].dense(self.stored)
        return dense.t().contiguous() if self.is_transposed else dense

    def like(self, stored: Stored) -> "SparseWeight":
        return SparseWeight(stored, is_transposed=self.is_transposed)

    def stored_from(self, dense: Tensor) -> Stored:
        """A tensor of this shape, in this form."""
        return FORMATS[self.kind].store(dense.t().contiguous() if self.is_transposed else dense, self.run)

    def share_memory_(self) -> "SparseWeight":
        for part in self.stored.parts:
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.stored.parts)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(FORMATS[self.kind].parts), (self.kind, self.dtype, self.run, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], rest: Any, shape: Any, strides: Any) -> "SparseWeight":
        kind, dtype, size, is_transposed = rest
        own = tuple(parts[name] for name in FORMATS[kind].parts)
        return SparseWeight(
            Stored(kind, shape[:: -1 if is_transposed else 1], dtype, size, own), is_transposed=is_transposed
        )

    __torch_function__ = classmethod(torch_function(FUNCTIONS))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in OPERATORS:
            return OPERATORS[func](*args, **kwargs or {})
        # Inference mode skips the step that takes composite operators apart.
        if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return result
        shape = next(list(one.shape) for one in tree_leaves((args, kwargs)) if isinstance(one, cls))
        raise NotImplementedError(
            f"a converted weight serves only its layer's product, not {func}: use its .to_dense(), or leave "
            f"the layer out with filter_fn. Its shape is {shape}"
        )


torch.serialization.add_safe_globals([SparseWeight])
refuse_as_data_of_others().append(SparseWeight)


def check_sizes(weight: SparseWeight) -> None:
    kind, run = getattr(weight, "kind", ""), getattr(weight, "run", None)
    sized = isinstance(run, int) and (run > 0 if kind in ("block", "int4") else run == 0)
    if kind not in FORMATS or not sized or weight.ndim != 2 or weight.dtype not in DTYPES:
        raise damaged(f"no form is {kind!r} of size {run}, in {weight.ndim} dimensions of {weight.dtype}")
    form, stored = FORMATS[kind], weight.stored
    device = stored.parts[0].device
    for name, part, (shape, dtype) in zip(form.parts, stored.parts, form.plan(stored), strict=True):
        if (part.shape, part.dtype, part.device) != (shape, dtype, device) or not part.is_contiguous():
            raise damaged(f"its {name} must be a contiguous {list(shape)} of {dtype} on {device}")
