"""Embedding bags over many quantised tables."""

from ops.embeddings.bags import registered  # noqa: F401
