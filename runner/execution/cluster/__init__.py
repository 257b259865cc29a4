"""Runs whose jobs a Hydra launcher sends to other processes or machines. See docs/clusters.md."""
