"""What the Numba kernels share: how they are compiled and launched, a maximum and a fast `exp`."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from endstop.kernels.disk_cache import cached_if_possible

Array = Any  # a NumPy array inside a kernel
Share = tuple[int, int]  # one thread's part of some work: its number, and how many there are

LOG2_E = 1 / math.log(2)
_INFINITY_BITS = 0x7F800000
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number, as an exponent, in the low bits

# Sums may be reordered, so that they vectorise. The order then depends on a loop's length alone,
# so a loop over one row gives the same bits in any batch. NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
_INNER = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
_launch_lock = threading.Lock()  # Numba's fallback thread pool takes one caller at a time
_caller = threading.local()


def serial(function: Callable[..., Any]) -> Any:
    """A kernel that makes no array. Its slices then need no reference counts."""
    options = _OPTIONS | {"no_cfunc_wrapper": True, "_nrt": False}
    return cached_if_possible(numba.njit(**options)(function))


def inner(function: Callable[..., Any]) -> Any:
    """The same, for kernels alone to call. It is quicker to compile, and is cached with them."""
    return numba.njit(**_INNER)(function)


def as_written(function: Callable[..., Any]) -> Any:
    """An inner function whose sums keep their order."""
    return numba.njit(**_INNER | {"fastmath": {"contract"}})(function)


def allocating(function: Callable[..., Any]) -> Any:
    """An inner function that makes arrays."""
    return numba.njit(**_INNER | {"_nrt": True})(function)


def parallel(function: Callable[..., Any]) -> Any:
    """A kernel with a `prange` over `lanes`, its last argument: one for each of torch's threads."""
    kernel = numba.njit(parallel=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    kernel = cached_if_possible(kernel)

    def launch(*arguments: Any) -> Any:
        threads = torch.get_num_threads()
        with _launch_lock:
            if getattr(_caller, "threads", None) != threads:
                numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
                torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count
                _caller.threads = threads
            return kernel(*arguments, threads)

    return launch


@inner
def stretch_of(count: int, share: Share) -> tuple[int, int]:
    """The start and the stop of a share's items."""
    return count * share[0] // share[1], count * (share[0] + 1) // share[1]


def _bitcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def float_from_bits(context: Any, bits: Any) -> Any:
    return numba.float32(numba.int32), _bitcast


@intrinsic
def bits_of(context: Any, value: Any) -> Any:
    return numba.int32(numba.float32), _bitcast


def emit_prefetch(builder: Any, address: Any) -> None:
    """Any address will do, since a prefetch cannot fault."""
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch")
    builder.call(prefetch, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(3), word(1)])


@intrinsic
def read_ahead(context: Any, values: Any, place: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(values)(context, builder, arguments[0])
        emit_prefetch(builder, builder.gep(array.data, [arguments[1]]))

    return numba.void(values, numba.intp), build


@inner
def peak_of(values: Array) -> np.float32:
    """The highest value, or NaN if there is one.

    It compares bit patterns, since a float maximum that respects NaN does not vectorise.
    """
    high, low, unsigned = np.int32(-(2**31)), np.int32(2**31 - 1), np.uint32(0)
    for i in range(len(values)):
        bits = bits_of(values[i])
        high, low, unsigned = max(high, bits), min(low, bits), max(unsigned, np.uint32(bits))
    if high > _INFINITY_BITS or unsigned > _INFINITY_BITS + 2**31:
        return np.float32(math.nan)
    return float_from_bits(high if high >= 0 else low)  # negatives order backwards


@as_written
def exp2(power: np.float32) -> np.float32:
    """2 ** power for power <= 0, within 2e-7, in a form that vectorises.

    It stops at 2 ** -100, since some CPUs are very slow with subnormal numbers. So does NaN.
    """
    power = power if power > np.float32(-100) else np.float32(-100)
    rounded = power + np.float32(_ROUNDER)
    x = power - (rounded - np.float32(_ROUNDER))
    # In pairs, since the CPU would wait for each step of Horner's rule.
    high = np.float32(1.3276472e-3) * x + np.float32(9.6755413e-3)
    middle = np.float32(5.5507133e-2) * x + np.float32(2.4022120e-1)
    low = np.float32(6.9314697e-1) * x + np.float32(1)
    series = (high * (x * x) + middle) * (x * x) + low
    return series * float_from_bits(np.int32(bits_of(rounded) << 23))
