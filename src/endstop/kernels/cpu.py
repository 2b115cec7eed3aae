"""What the Numba kernels share: how they are compiled and launched, and a fast `exp`."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from endstop.kernels.disk_cache import cached_if_possible

Array = Any  # a NumPy array inside a kernel

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
_launch_lock = threading.Lock()  # Numba's fallback thread pool takes one caller at a time
_caller = threading.local()


def serial(function: Callable[..., Any]) -> Any:
    """For a function that makes no array. Its slices then need no reference counts."""
    return cached_if_possible(numba.njit(_nrt=False, **_OPTIONS)(function))


def allocating(function: Callable[..., Any]) -> Any:
    return cached_if_possible(numba.njit(_nrt=True, **_OPTIONS)(function))


def parallel(function: Callable[..., Any]) -> Any:
    """A kernel with a `prange`. It uses as many threads as torch does."""
    kernel = cached_if_possible(numba.njit(parallel=True, **_OPTIONS)(function))

    def launch(*arguments: Any) -> Any:
        threads = torch.get_num_threads()
        with _launch_lock:
            if getattr(_caller, "threads", None) != threads:
                numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
                torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count
                _caller.threads = threads
            return kernel(*arguments)

    return launch


@intrinsic
def float_from_bits(context: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(numba.float32))

    return numba.float32(numba.int32), build


@serial
def exp2(power: np.float32) -> np.float32:
    """2 ** power for power <= 0, within 2e-7, in a form that vectorises."""
    power = power if power > np.float32(-126) else np.float32(-126)
    whole = np.floor(power + np.float32(0.5))
    x = power - whole
    series = np.float32(1.3276472e-3) * x + np.float32(9.6755413e-3)
    series = (series * x + np.float32(5.5507133e-2)) * x + np.float32(2.4022120e-1)
    series = (series * x + np.float32(6.9314697e-1)) * x + np.float32(1)
    return series * float_from_bits(np.int32(np.int32(whole + np.float32(127)) << 23))
