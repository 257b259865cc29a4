"""Searches an impl's space of params for its fastest config. Nothing here measures."""
