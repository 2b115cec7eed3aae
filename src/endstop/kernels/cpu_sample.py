"""The sampler on the CPU. It never sorts, and it skips the blocks of a row that cannot matter."""

import math

import numpy as np
from numba import prange

from endstop.kernels import layout as at
from endstop.kernels.cpu import Array, as_written, inner, parallel
from endstop.kernels.cpu_draw import draw
from endstop.kernels.cpu_floor import floor_by_weight, min_p_floor, next_up, top_k_bound
from endstop.kernels.cpu_mass import (
    BLOCK,
    ROUGHNESS,
    mass_of_peaks,
    masses,
    rate_of,
    rough_masses,
    scan,
)

_NEAR = 7.0  # nats under the peak


@parallel
def sample_rows(logits: Array, edited: Array, settings: Array, results: Array, lanes: int) -> None:
    """logits: [rows, vocabulary]. A row with edits is read from `edited` instead."""
    rows, size = logits.shape
    for lane in prange(min(rows, lanes)):
        peaks = np.empty((size + BLOCK - 1) // BLOCK, np.float32)
        scratch = np.empty(size + 1, np.float32)
        for row in range(lane, rows, lanes):
            source = int(settings[row, at.EDITED_ROW])
            values = logits[row] if source < 0 else edited[source]
            _sample_row(values, logits[row], settings[row], results[row], peaks, scratch)


@inner
def _sample_row(
    values: Array, raw: Array, settings: Array, result: Array, peaks: Array, scratch: Array
) -> None:
    temperature, mode = settings[at.TEMPERATURE], settings[at.MODE]
    scale = 1.0 if mode == at.RAW or temperature == 0 else temperature
    needs_raw = mode == at.RAW and settings[at.EDITED_ROW] >= 0
    peak, total = scan(values, peaks, 0.0 if mode == at.NO_LOGPROB or needs_raw else scale)
    if not math.isfinite(peak):
        result[at.TOKEN] = at.ALL_BANNED if peak < 0 else at.NOT_FINITE
        return
    block = _first_at(peaks, peak)
    token, floor = block * BLOCK + _first_at(values[block * BLOCK :], peak), -math.inf
    if temperature > 0:
        token, floor = _filtered_draw(values, peaks, peak, token, settings, scratch)
    result[at.TOKEN] = token
    if mode == at.NO_LOGPROB:
        return

    if needs_raw:
        values = raw
        peak, total = scan(raw, peaks, scale)
    if mode != at.PROCESSED:
        floor = -math.inf
    if floor > -math.inf:
        total, _ = masses(values, peaks, peak, scale, floor, peak)
    result[at.PEAK], result[at.SCALE], result[at.FLOOR] = peak, scale, floor
    result[at.LOG_TOTAL] = math.log(total)
    result[at.LOGPROB] = _logprob(values[token], result)


@as_written
def _logprob(logit: np.float32, result: Array) -> float:
    return (np.float64(logit) - result[at.PEAK]) / result[at.SCALE] - result[at.LOG_TOTAL]


@inner
def _first_at(values: Array, peak: float) -> int:
    place = 0
    while values[place] != peak:
        place += 1
    return place


@inner
def _filtered_draw(
    values: Array, peaks: Array, peak: float, first: int, settings: Array, scratch: Array
) -> tuple[int, float]:
    """The token, and the filters' floor if the logprob needs it."""
    temperature, top_k, top_p = settings[at.TEMPERATURE], settings[at.TOP_K], settings[at.TOP_P]
    top_k_floor = bound = -math.inf
    if top_k > 0:
        top_k_floor = top_k_bound(peaks, peak, top_k, scratch)
        top_k_floor = floor_by_weight(values, peaks, peak, top_k_floor, top_k, 0.0, scratch)
    floor = max(top_k_floor, min_p_floor(peak, temperature, settings[at.MIN_P]))
    if top_p < 1:
        # Even all the tokens under this bound together fit into what top-p leaves out.
        left_out = (1 - top_p) * mass_of_peaks(peaks, peak, temperature, top_k_floor)
        bound = peak + temperature * (math.log(left_out / len(values)) - 0.01)
    # Rejection sampling: a winner that top-p keeps also wins among all that it keeps.
    while True:
        token = draw(values, peaks, peak, max(floor, bound), first, settings)
        if top_p == 1 or _top_p_keeps(values, peaks, peak, top_k_floor, token, settings):
            break
        bound = next_up(values[token])
    if top_p < 1 and settings[at.MODE] == at.PROCESSED:
        wanted = top_p * masses(values, peaks, peak, temperature, top_k_floor, peak)[0]
        bound, rate = max(bound, top_k_floor), np.float64(rate_of(temperature))
        top_p_floor = floor_by_weight(values, peaks, peak, bound, wanted, rate, scratch)
        floor = max(floor, min(top_p_floor, values[token]))  # the two sums may round differently
    return token, floor


@inner
def _top_p_keeps(
    values: Array, peaks: Array, peak: float, top_k_floor: float, token: int, settings: Array
) -> bool:
    """The tokens near the peak are in few blocks, and a rough sum of them settles most draws."""
    temperature, top_p, logit = (
        settings[at.TEMPERATURE],
        settings[at.TOP_P],
        np.float64(values[token]),
    )
    if logit == peak:
        return True
    near = max(top_k_floor, min(logit, np.float64(np.float32(peak - _NEAR * temperature))))
    for floor in (near, top_k_floor):
        total, likelier = rough_masses(values, peaks, peak, temperature, floor, logit)
        against, in_favour = (1 - top_p) * likelier, top_p * (total - likelier)
        if against * ROUGHNESS < in_favour:
            return True
    if against > in_favour * ROUGHNESS:
        return False
    total, likelier = masses(values, peaks, peak, temperature, top_k_floor, logit)
    return likelier < top_p * total
