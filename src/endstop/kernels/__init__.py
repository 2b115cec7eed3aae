"""Numba kernels for the CPU and Triton kernels for CUDA.

The sampling and finish kernels of both read the tables in layout.py. The CPU also has linear, norm
and attention kernels. The tests compare each kernel with a plain reference.
"""
