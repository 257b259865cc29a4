"""Watches one step of a model, and describes its operators so that they can be replayed."""
