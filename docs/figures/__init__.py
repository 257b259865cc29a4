"""Rewrites the tables of docs/performance.md from stored runs. It is no part of the package."""
