"""Stored rows: writing, reading, querying and comparing them."""
