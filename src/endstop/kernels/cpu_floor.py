"""Each filter as a floor under a row's logits. A histogram finds it, with no sorting."""

import math

import numpy as np

from endstop.kernels.cpu import Array, allocating, exp2, float_from_bits, inner
from endstop.kernels.cpu_mass import BLOCK

_BINS = 1024
_STRIP = 32  # testing so many logits at once is quicker than copying them one by one


@inner
def floor_by_weight(
    values: Array,
    peaks: Array,
    peak: float,
    bound: float,
    wanted: float,
    rate: float,
    scratch: Array,
) -> float:
    """Top-p's floor, or at rate 0 top-k's. It is known not to be under `bound`."""
    return _select(scratch, _gather(values, peaks, bound, scratch), wanted, peak, rate)


@inner
def top_k_bound(peaks: Array, peak: float, top_k: float, scratch: Array) -> float:
    """k blocks have a token at or above the k-th highest block peak."""
    count = _keep(peaks, np.float32(-math.inf), scratch, np.int64(0))
    return _select(scratch, count, top_k, peak, 0.0) if count >= top_k else -math.inf


@inner
def min_p_floor(peak: float, temperature: float, min_p: float) -> float:
    if min_p == 0:
        return -math.inf
    drop = temperature * math.log(min_p)
    floor = np.float32(peak + drop)
    return next_up(floor) if floor - peak < drop else np.float64(floor)


@inner
def next_up(value: np.float32) -> float:
    return np.float64(np.nextafter(value, np.float32(math.inf)))


@inner
def _gather(values: Array, peaks: Array, bound: float, scratch: Array) -> int:
    count, bottom = 0, np.float32(bound)
    for block in range(len(peaks)):
        if peaks[block] >= bottom:
            for start in range(block * BLOCK, (block + 1) * BLOCK, _STRIP):
                part, is_wanted = values[start : start + _STRIP], False
                for i in range(len(part)):
                    is_wanted |= part[i] >= bottom
                if is_wanted:
                    count = _keep(part, bottom, scratch, count)
    return count


@inner
def _keep(part: Array, bottom: np.float32, scratch: Array, count: int) -> int:
    """Appends the finite values at or above `bottom`, without a branch."""
    bottom, end = max(bottom, np.float32(-3.4028235e38)), np.uint64(count)
    for i in range(len(part)):
        scratch[end] = part[i]
        end += np.uint64(part[i] >= bottom)
    return int(end)


@allocating
def _select(scratch: Array, count: int, wanted: float, peak: float, rate: float) -> float:
    """The highest value such that those at or above it weigh `wanted`, or else the lowest value.

    A value weighs 2 ** ((x - peak) * rate), so at rate 0 this counts. Each round keeps one bin
    of a histogram, until one value is left.
    """
    masses, ends = np.empty(_BINS), np.empty(2, np.float32)
    weights, bins = np.empty(BLOCK, np.float32), np.empty(BLOCK, np.uint32)
    top, rate32 = np.float32(peak), np.float32(rate)
    while True:
        _find_ends(scratch[:count], ends)
        low, high = np.float64(ends[0]), np.float64(ends[1])
        if low == high:
            return low
        used = min(_BINS, 2 * count)
        spread = (used - 0.5) / (high - low)
        masses[:used] = 0
        for start in range(0, count, BLOCK):
            part = scratch[start : min(count, start + BLOCK)]
            for i in range(len(part)):
                weights[i] = exp2((part[i] - top) * rate32) if rate32 else np.float32(1)
                bins[i] = np.int32((high - part[i]) * spread)
            for i in range(len(part)):
                masses[bins[i]] += weights[i]
        chosen = 0
        while chosen < used and masses[chosen] < wanted:
            wanted -= masses[chosen]
            chosen += 1
        if chosen == used:
            return low
        end = 0
        for start in range(0, count, BLOCK):
            part = scratch[start : min(count, start + BLOCK)]
            for i in range(len(part)):
                bins[i] = np.int32((high - part[i]) * spread)
            for i in range(len(part)):
                if bins[i] == chosen:
                    scratch[end] = part[i]
                    end += 1
        count = end


@inner
def _find_ends(values: Array, ends: Array) -> None:
    """The lowest and the highest value, by bit patterns that order as the floats do."""
    bits, low, high = values.view(np.int32), np.int32(2**31 - 1), np.int32(-(2**31))
    for i in range(len(bits)):
        key = _ordered(bits[i])
        low, high = min(low, key), max(high, key)
    ends[0], ends[1] = float_from_bits(_ordered(low)), float_from_bits(_ordered(high))


@inner
def _ordered(bits: np.int32) -> np.int32:
    return np.int32(bits ^ (np.int32(bits >> 31) & 0x7FFFFFFF))
