"""Linear layers with compressed, sparse weights. See docs/sparse-linear.md."""

from ops.sparsity.linear import operations  # noqa: F401
