"""Row-wise quantisation to 8, 4 and 2 bits."""

from ops.embeddings.quantize import registered  # noqa: F401
