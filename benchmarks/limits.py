"""What this machine can do at best, on torch's threads: the limits of any engine."""

from functools import partial

import numpy as np
import torch

from benchmarks.timing import seconds_of
from endstop.kernels.cpu_linear import pack, product


def _best_seconds(works):
    return min(seconds_of(work) for _ in range(15) for work in works)


def matrix_rate():
    """Float32 operations a second: the better of torch's BLAS and our kernel, on a big product."""
    size = 1536
    x, weight = torch.randn(size, size), torch.randn(size, size)
    works = partial(torch.mm, x, weight), partial(product, x, pack(weight), size)
    return 2 * size**3 / _best_seconds(works)


def memory_bandwidth():
    """Bytes read a second: the better of torch's sum and our kernel's read of 1 GiB."""
    panels = np.ones((1 << 14, 1 << 10, 16), np.float32)  # NumPy asks for huge pages
    x, packed = torch.ones(1, 1 << 10), panels.view(np.int16)
    works = torch.from_numpy(panels).sum, partial(product, x, packed, 1)
    return panels.nbytes / _best_seconds(works)
