"""Where the kernels run, and how often the host waits for them."""

import os
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import torch

ON_GPU = torch.cuda.is_available()
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")

_HOST_READS = "item", "tolist", "cpu", "numpy", "__float__", "__int__", "__index__", "__bool__"


def waits_in(work):
    """The synchronisations that torch reports on a GPU. Without one, the reads of a tensor."""
    return _synchronisations_in(work) if ON_GPU else _host_reads_in(work)


def _synchronisations_in(work):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def _host_reads_in(work):
    reads = []

    def counted(read):
        return lambda *args, **kwargs: reads.append(read) or read(*args, **kwargs)

    with ExitStack() as stack:
        for name in _HOST_READS:
            stack.enter_context(
                patch.object(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
            )
        work()
    return len(reads)
