"""Gathering pooled embeddings on one device."""

from ops.embeddings.merge import registered  # noqa: F401
