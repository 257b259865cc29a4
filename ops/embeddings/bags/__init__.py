"""Embedding bags over many quantised tables."""
