"""All that touches Numba's or CUDA's internals: compiling, caching, launching and intrinsics."""
