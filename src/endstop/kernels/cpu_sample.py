"""The sampler on the CPU. It never sorts, and it skips the blocks of a row that cannot matter."""

import math

import numpy as np
from numba import prange

from endstop.kernels import layout as at
from endstop.kernels.cpu import (
    Array,
    allocating,
    as_written,
    exp2,
    float_from_bits,
    parallel,
    serial,
)

_BLOCK = 256
_BINS = 1024
_LOG2_E = 1 / math.log(2)
_INFINITY_BITS = 0x7F800000
_NEGLIGIBLE = 30.0  # nats under the peak; a million such tokens hold 1e-7 of the mass
_NEAR = 7.0
_MOST_NOISE = 22.9  # what the smallest 32-bit hash gives


@parallel
def sample_rows(logits: Array, edited: Array, settings: Array, results: Array, lanes: int) -> None:
    """logits: [rows, vocabulary]. A row with edits is read from `edited` instead."""
    rows, size = logits.shape
    for lane in prange(min(rows, lanes)):
        peaks = np.empty((size + _BLOCK - 1) // _BLOCK, np.float32)
        scratch = np.empty(size + 1, np.float32)
        for row in range(lane, rows, lanes):
            source = int(settings[row, at.EDITED_ROW])
            values = logits[row] if source < 0 else edited[source]
            _sample_row(values, logits[row], settings[row], results[row], peaks, scratch)


@serial
def _sample_row(
    values: Array, raw: Array, settings: Array, result: Array, peaks: Array, scratch: Array
) -> None:
    peak = _block_peaks(values, peaks)
    if not math.isfinite(peak):
        result[at.TOKEN] = at.ALL_BANNED if peak < 0 else at.NOT_FINITE
        return
    block = _first_at(peaks, peak)
    token = block * _BLOCK + _first_at(values[block * _BLOCK :], peak)
    temperature, mode = settings[at.TEMPERATURE], settings[at.MODE]
    floor = -math.inf
    if temperature > 0:
        token, floor = _filtered_draw(values, peaks, peak, token, settings, scratch)
    result[at.TOKEN] = token
    if mode == at.NO_LOGPROB:
        return

    scale = 1.0 if mode == at.RAW or temperature == 0 else temperature
    if mode == at.RAW and settings[at.EDITED_ROW] >= 0:
        values, peak = raw, _block_peaks(raw, peaks)
    if mode != at.PROCESSED:
        floor = -math.inf
    total = _mass(values, peaks, peak, scale, floor)
    result[at.PEAK], result[at.SCALE], result[at.FLOOR] = peak, scale, floor
    result[at.LOG_TOTAL] = math.log(total)
    result[at.LOGPROB] = _logprob(values[token], result)


@as_written
def _logprob(logit: np.float32, result: Array) -> float:
    return (np.float64(logit) - result[at.PEAK]) / result[at.SCALE] - result[at.LOG_TOTAL]


@serial
def _first_at(values: Array, peak: float) -> int:
    place = 0
    while values[place] != peak:
        place += 1
    return place


@serial
def _block_peaks(values: Array, peaks: Array) -> float:
    """Fills in each block's maximum, and returns the row's, or NaN.

    It compares bit patterns, since a float maximum that respects NaN does not vectorise.
    """
    bits, peak = values.view(np.int32), -math.inf
    for block in range(len(peaks)):
        part = bits[block * _BLOCK : (block + 1) * _BLOCK]
        high, low, unsigned = np.int32(-(2**31)), np.int32(2**31 - 1), np.uint32(0)
        for i in range(len(part)):
            high, low = max(high, part[i]), min(low, part[i])
            unsigned = max(unsigned, np.uint32(part[i]))
        if high > _INFINITY_BITS or unsigned > _INFINITY_BITS + 2**31:
            return math.nan
        peaks[block] = float_from_bits(high if high >= 0 else low)  # negatives order backwards
        peak = max(peak, np.float64(peaks[block]))
    return peak


@serial
def _rate(temperature: float) -> np.float32:
    """Turns a logit's distance from the peak into a power of 2, and never 0 times infinity."""
    return np.float32(min(max(_LOG2_E / temperature, 1e-30), 1e38))


@serial
def _mass(values: Array, peaks: Array, peak: float, temperature: float, floor: float) -> float:
    """The sum of exp((x - peak) / temperature) over x >= floor, which is a float32 value."""
    rate, top, bottom = _rate(temperature), np.float32(peak), np.float32(floor)
    lowest, total = max(floor, peak - _NEGLIGIBLE * temperature), 0.0
    for block in range(len(peaks)):
        if peaks[block] >= lowest:
            part, subtotal = values[block * _BLOCK : (block + 1) * _BLOCK], np.float32(0)
            if floor == -math.inf:
                for i in range(len(part)):
                    subtotal += exp2((part[i] - top) * rate)
            else:
                for i in range(len(part)):
                    weight = exp2((part[i] - top) * rate)
                    subtotal += weight if part[i] >= bottom else np.float32(0)
            total += subtotal
    return total


@serial
def _filtered_draw(
    values: Array, peaks: Array, peak: float, first: int, settings: Array, scratch: Array
) -> tuple[int, float]:
    """The token, and the filters' floor if the logprob needs it."""
    temperature, top_k, top_p = settings[at.TEMPERATURE], settings[at.TOP_K], settings[at.TOP_P]
    top_k_floor = -math.inf
    if top_k > 0:
        # k blocks have a token at or above the k-th highest block peak.
        count = _keep(peaks, np.float32(-math.inf), scratch, 0)
        bound = _select(scratch, count, top_k, peak, 0.0) if count >= top_k else -math.inf
        top_k_floor = _select(scratch, _gather(values, peaks, bound, scratch), top_k, peak, 0.0)
    floor = max(top_k_floor, _min_p_floor(peak, temperature, settings[at.MIN_P]))
    if top_p == 1:
        return _draw(values, peaks, peak, floor, first, settings), floor

    # The tokens near the peak are in few blocks, and their mass is enough to settle most draws.
    near = max(top_k_floor, np.float64(np.float32(peak - _NEAR * temperature)))
    near_mass = _mass(values, peaks, peak, temperature, near)
    # Even all the tokens under this bound together fit into what top-p leaves out.
    bound = peak + temperature * (math.log((1 - top_p) * near_mass / len(values)) - 0.01)
    # A winner that top-p keeps also wins among what it keeps, so mostly its floor is not needed.
    token = _draw(values, peaks, peak, max(floor, bound), first, settings)
    likelier = _mass(values, peaks, peak, temperature, _next_up(values[token]))
    if likelier >= top_p * near_mass or settings[at.MODE] == at.PROCESSED:
        wanted = top_p * _mass(values, peaks, peak, temperature, top_k_floor)
        bound = max(bound, top_k_floor, values[token] if likelier >= wanted else -math.inf)
        count = _gather(values, peaks, bound, scratch)
        floor = max(floor, _select(scratch, count, wanted, peak, _rate(temperature)))
        if values[token] < floor:
            token = _draw(values, peaks, peak, floor, first, settings)
    return token, floor


@serial
def _min_p_floor(peak: float, temperature: float, min_p: float) -> float:
    if min_p == 0:
        return -math.inf
    drop = temperature * math.log(min_p)
    floor = np.float32(peak + drop)
    return _next_up(floor) if floor - peak < drop else np.float64(floor)


@serial
def _next_up(value: np.float32) -> float:
    return np.float64(np.nextafter(value, np.float32(math.inf)))


@serial
def _gather(values: Array, peaks: Array, bound: float, scratch: Array) -> int:
    count, bottom = 0, np.float32(bound)
    for block in range(len(peaks)):
        if peaks[block] >= bottom:
            count = _keep(values[block * _BLOCK : (block + 1) * _BLOCK], bottom, scratch, count)
    return count


@serial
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
    weights, bins = np.empty(_BLOCK, np.float32), np.empty(_BLOCK, np.uint32)
    top, rate32 = np.float32(peak), np.float32(rate)
    while True:
        _find_ends(scratch[:count], ends)
        low, high = np.float64(ends[0]), np.float64(ends[1])
        if low == high:
            return low
        used = min(_BINS, 2 * count)
        spread = (used - 0.5) / (high - low)
        masses[:used] = 0
        for start in range(0, count, _BLOCK):
            part = scratch[start : min(count, start + _BLOCK)]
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
        for start in range(0, count, _BLOCK):
            part = scratch[start : min(count, start + _BLOCK)]
            for i in range(len(part)):
                bins[i] = np.int32((high - part[i]) * spread)
            for i in range(len(part)):
                if bins[i] == chosen:
                    scratch[end] = part[i]
                    end += 1
        count = end


@serial
def _find_ends(values: Array, ends: Array) -> None:
    """The lowest and the highest value, by bit patterns that order as the floats do."""
    bits, low, high = values.view(np.int32), np.int32(2**31 - 1), np.int32(-(2**31))
    for i in range(len(bits)):
        key = _ordered(bits[i])
        low, high = min(low, key), max(high, key)
    ends[0], ends[1] = float_from_bits(_ordered(low)), float_from_bits(_ordered(high))


@serial
def _ordered(bits: np.int32) -> np.int32:
    return np.int32(bits ^ (np.int32(bits >> 31) & 0x7FFFFFFF))


@allocating
def _draw(
    values: Array, peaks: Array, peak: float, floor: float, first: int, settings: Array
) -> int:
    """The Gumbel argmax over x >= floor. `first` is the peak's token."""
    temperature, bottom = settings[at.TEMPERATURE], np.float32(floor)
    low, high = np.uint32(settings[at.KEY_LOW]), np.uint32(settings[at.KEY_HIGH])
    hashes = np.empty(_BLOCK, np.uint32)
    winner, best = first, _gumbel(_hash(np.uint32(first), low, high))
    for block in range(len(peaks)):
        height = (peaks[block] - peak) / temperature
        if peaks[block] < bottom or height + _MOST_NOISE < best:
            continue
        part, start = values[block * _BLOCK : (block + 1) * _BLOCK], np.uint32(block * _BLOCK)
        # The noise is under -log(hash / 2**32), so only hashes under this limit can win.
        limit = np.uint32(min(2.0**32 - 1, 2.0**32 * math.exp(height - best) + 1))
        smallest = np.uint32(0xFFFFFFFF)
        for i in range(len(part)):
            hashes[i] = _hash(np.uint32(start + np.uint32(i)), low, high)
            smallest = min(smallest, hashes[i])
        if smallest <= limit:
            for i in range(len(part)):
                if hashes[i] <= limit and part[i] >= bottom:
                    score = (part[i] - peak) / temperature + _gumbel(hashes[i])
                    if score > best:
                        winner, best = block * _BLOCK + i, score
    return winner


@serial
def _hash(token: np.uint32, low: np.uint32, high: np.uint32) -> np.uint32:
    return _mix(np.uint32(_mix(np.uint32(token ^ low)) ^ high))


@serial
def _mix(word: np.uint32) -> np.uint32:
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(16))) * np.uint32(at.MIX_1))
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(13))) * np.uint32(at.MIX_2))
    return np.uint32(word ^ (word >> np.uint32(16)))


@serial
def _gumbel(hashed: np.uint32) -> float:
    return -math.log(-math.log1p(-(hashed + 0.5) / 2.0**32))
