"""Numba kernels for torch tensors, on the CPU and CUDA. Each family of operators is a subpackage."""
