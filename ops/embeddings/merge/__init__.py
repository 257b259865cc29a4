"""Gathering pooled embeddings on one device."""
