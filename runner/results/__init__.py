"""Rows: making, storing, loading, showing and comparing them."""
