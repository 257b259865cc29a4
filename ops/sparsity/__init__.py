"""2:4 sparse matrices for training. See docs/sparsity.md."""

from ops.sparsity.api import sparse24_largest_mask_2d, sparsify24, sparsify24_like, sparsify24_ste
from ops.sparsity.tensor import Sparse24Tensor

__all__ = ["Sparse24Tensor", "sparse24_largest_mask_2d", "sparsify24", "sparsify24_like", "sparsify24_ste"]
