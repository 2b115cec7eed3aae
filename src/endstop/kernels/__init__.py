"""Numba kernels for the CPU and Triton kernels for CUDA.

The sampling and finish kernels of both read the tables in layout.py. Both have paged attention, and
the CPU has the rest of a forward pass too. The tests compare each kernel with a plain reference.
"""
