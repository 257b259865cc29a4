"""What makes machine code: the intrinsics that kernels are written with, and the CUDA compiler."""
