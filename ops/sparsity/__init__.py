"""2:4 matrices for training, and sparse layers for inference. See docs/sparsity.md and sparse-linear.md."""

from ops.sparsity import operations, registered  # noqa: F401
from ops.sparsity.api import sparse24_largest_mask_2d, sparsify24, sparsify24_like, sparsify24_ste
from ops.sparsity.layer import Sparse24Linear, swap_sparse24_, unswap_sparse24_
from ops.sparsity.linear import huggingface  # noqa: F401
from ops.sparsity.linear.api import apply_fake_sparsity, prune_blocks_, register_sparsify_handler, sparsify_
from ops.sparsity.linear.configs import (
    BlockSparseWeightConfig,
    Int4SemiSparseConfig,
    Int8SemiSparseConfig,
    SemiSparseWeightConfig,
    block_sparse_weight,
    semi_sparse_weight,
)
from ops.sparsity.linear.files import load_, save
from ops.sparsity.linear.layers import summary
from ops.sparsity.linear.weight import SparseWeight
from ops.sparsity.tensor import Sparse24Tensor

__all__ = [
    "BlockSparseWeightConfig",
    "Int4SemiSparseConfig",
    "Int8SemiSparseConfig",
    "SemiSparseWeightConfig",
    "Sparse24Linear",
    "Sparse24Tensor",
    "SparseWeight",
    "apply_fake_sparsity",
    "block_sparse_weight",
    "load_",
    "prune_blocks_",
    "register_sparsify_handler",
    "save",
    "semi_sparse_weight",
    "sparse24_largest_mask_2d",
    "sparsify24",
    "sparsify24_like",
    "sparsify24_ste",
    "sparsify_",
    "summary",
    "swap_sparse24_",
    "unswap_sparse24_",
]
