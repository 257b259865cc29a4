"""Benchmarks of the measurements themselves, through the real command."""
