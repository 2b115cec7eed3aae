"""The Gumbel argmax on the CPU, with the noise of sampling/noise.py.

That hash is two rounds of shift, multiply, shift, multiply, shift. A shift here is `_fold`, which
undoes itself and distributes over XOR. So the first is the same for a whole block, the two in the
middle cancel but for the key, and the last leaves the high bits that rule out most tokens.
"""

import math

import numpy as np

from endstop.kernels import layout as at
from endstop.kernels.cpu import Array, allocating, inner
from endstop.kernels.cpu_mass import BLOCK

_MOST_NOISE = 22.9  # what the smallest 32-bit hash gives
_OFFSETS = np.arange(BLOCK, dtype=np.uint32)


@allocating
def draw(
    values: Array, peaks: Array, peak: float, floor: float, first: int, settings: Array
) -> int:
    """Over x >= floor. `first` is the peak's token."""
    temperature, bottom = settings[at.TEMPERATURE], np.float32(floor)
    low, high = np.uint32(settings[at.KEY_LOW]), _fold(np.uint32(settings[at.KEY_HIGH]))
    words = np.empty(BLOCK, np.uint32)
    winner, best = first, _gumbel(_unfolded_hash(_fold(np.uint32(first ^ low)), high))
    for block in range(len(peaks)):
        height = (peaks[block] - peak) / temperature
        if peaks[block] < bottom or height + _MOST_NOISE < best:
            continue
        part, start = values[block * BLOCK : (block + 1) * BLOCK], np.uint32(block * BLOCK)
        # The noise is under -log(hash / 2**32), so only hashes under this limit can win.
        limit = np.uint32(min(2.0**32 - 1, 2.0**32 * math.exp(height - best) + 1))
        limit, smallest = np.uint32(limit | 0xFFFF), np.uint32(0xFFFFFFFF)
        folded = _fold(np.uint32(start ^ low))
        for i in range(len(part)):
            words[i] = _unfolded_hash(np.uint32(folded ^ _OFFSETS[i]), high)
            smallest = min(smallest, words[i] if part[i] >= bottom else np.uint32(0xFFFFFFFF))
        if smallest <= limit:
            for i in range(len(part)):
                if words[i] <= limit and part[i] >= bottom:
                    score = (part[i] - peak) / temperature + _gumbel(words[i])
                    if score > best:
                        winner, best = block * BLOCK + i, score
    return winner


@inner
def _fold(word: np.uint32) -> np.uint32:
    return np.uint32(word ^ (word >> np.uint32(16)))


@inner
def _unfolded_hash(folded_token: np.uint32, folded_key: np.uint32) -> np.uint32:
    return _multiply(np.uint32(_multiply(folded_token) ^ folded_key))


@inner
def _multiply(word: np.uint32) -> np.uint32:
    word = np.uint32(word * np.uint32(at.MIX_1))
    return np.uint32(np.uint32(word ^ (word >> np.uint32(13))) * np.uint32(at.MIX_2))


@inner
def _gumbel(unfolded_hash: np.uint32) -> float:
    return -math.log(-math.log1p(-(_fold(unfolded_hash) + 0.5) / 2.0**32))
