"""Numba kernels for the CPU and Triton kernels for CUDA. Each has a plain reference elsewhere."""
