"""Linear layers with compressed, sparse weights. See docs/sparse-linear.md."""
