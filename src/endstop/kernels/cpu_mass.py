"""Sums of probability mass over a row of logits. They skip the blocks that cannot matter."""

import math
from typing import Any

import numpy as np

from endstop.kernels.cpu import (
    LOG2_E,
    Array,
    as_written,
    exp2,
    float_from_bits,
    inner,
    peak_of,
    read_ahead,
)

BLOCK = 256
ROUGHNESS = 1.07  # rough masses are too high, but by less than this factor
_NEGLIGIBLE = 30.0  # nats under the peak; a million such tokens hold 1e-7 of the mass
_READ_AHEAD, _LINE = 4 * BLOCK, 16  # in logits


@inner
def rate_of(temperature: float) -> np.float32:
    """Turns a logit's distance from the peak into a power of 2, and never 0 times infinity."""
    return np.float32(min(max(LOG2_E / temperature, 1e-30), 1e38))


@inner
def scan(values: Array, peaks: Array, temperature: float) -> tuple[float, float]:
    """Fills in each block's maximum. Returns the row's, or NaN, and the whole row's `masses`.

    This is the one pass that waits for memory, so the sum costs little here. At temperature 0
    there is none.
    """
    peak, total, rate = -math.inf, 0.0, rate_of(temperature)
    for block in range(len(peaks)):
        for line in range(0, BLOCK, _LINE):
            read_ahead(values, block * BLOCK + _READ_AHEAD + line)
        part = values[block * BLOCK : (block + 1) * BLOCK]
        highest = peaks[block] = peak_of(part)
        if math.isnan(highest):
            return math.nan, math.nan
        if highest > peak:
            total *= 2.0 ** ((peak - highest) * rate)
            peak = np.float64(highest)
        if temperature and highest > -math.inf and highest >= peak - _NEGLIGIBLE * temperature:
            top, subtotal = np.float32(peak), np.float32(0)
            for i in range(len(part)):
                subtotal += exp2((part[i] - top) * rate)
            total += subtotal
    return peak, total


def _summing(power_of_2: Any) -> Any:
    @inner
    def masses(
        values: Array, peaks: Array, peak: float, temperature: float, floor: float, mark: float
    ) -> tuple[float, float]:
        """The sums of exp((x - peak) / temperature) over x >= floor, and over x > mark >= floor.

        Both bounds are float32 values.
        """
        rate, top = rate_of(temperature), np.float32(peak)
        bottom, middle = np.float32(floor), np.float32(mark)
        lowest, total, above = max(floor, peak - _NEGLIGIBLE * temperature), 0.0, 0.0
        for block in range(len(peaks)):
            if peaks[block] >= lowest:
                part = values[block * BLOCK : (block + 1) * BLOCK]
                subtotal = upper = np.float32(0)
                for i in range(len(part)):
                    weight = power_of_2((part[i] - top) * rate)
                    subtotal += weight if part[i] >= bottom else np.float32(0)
                    upper += weight if part[i] > middle else np.float32(0)
                total, above = total + subtotal, above + upper
        return total, above

    return masses


@as_written
def _rough_exp2(power: np.float32) -> np.float32:
    """A straight line between the powers of 2, which is what a float's own bits are."""
    power = power if power > np.float32(-100) else np.float32(-100)
    return float_from_bits(np.int32(power * np.float32(2**23) + np.float32(127 * 2**23)))


masses, rough_masses = _summing(exp2), _summing(_rough_exp2)


@inner
def mass_of_peaks(peaks: Array, peak: float, temperature: float, floor: float) -> float:
    """A quick lower bound on the mass at or above `floor`."""
    rate, top, bottom, total = (
        rate_of(temperature),
        np.float32(peak),
        np.float32(floor),
        np.float32(0),
    )
    for i in range(len(peaks)):
        weight = exp2((peaks[i] - top) * rate)
        total += weight if peaks[i] >= bottom else np.float32(0)
    return np.float64(total)
