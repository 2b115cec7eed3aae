"""The sampler in Triton: one program for each row."""

import torch
import triton
import triton.language as tl

from endstop.kernels import layout as at
from endstop.kernels.cuda_floor import floor_for_weight, floor_within, load_block, weight_above
from endstop.kernels.triton_cache import give_triton_a_folder

BLOCK = 4096

give_triton_a_folder()


def sample_rows(
    logits: torch.Tensor, edited: torch.Tensor, settings: torch.Tensor, results: torch.Tensor
) -> None:
    sizes = logits.shape[1], settings.shape[1], results.shape[1], BLOCK
    with torch.cuda.device_of(logits):  # Triton launches on the thread's current device
        sample_kernel[(len(logits),)](
            logits, edited, settings, results, *sizes, num_warps=16, enable_fp_fusion=True
        )


@triton.jit
def _peak(values, size, block: tl.constexpr):
    """The highest logit, or infinity if any is NaN, and the lowest id that has it."""
    peak, token = tl.full([], float("-inf"), tl.float32), tl.full([], 0, tl.int32)
    for start in range(0, size, block):
        ids, x = load_block(values, start, size, block)
        x = tl.where(x != x, float("inf"), x)
        high = tl.max(x)
        token = tl.where(high > peak, tl.min(tl.where(x == high, ids, size)), token)
        peak = tl.maximum(peak, high)
    return peak, token


@triton.jit
def _mix(word):
    word = (word ^ (word >> 16)) * tl.full([], at.MIX_1, tl.uint32)
    word = (word ^ (word >> 13)) * tl.full([], at.MIX_2, tl.uint32)
    return word ^ (word >> 16)


@triton.jit
def _draw(values, size, peak, rate, floor, key_low, key_high, block: tl.constexpr):
    best, token = tl.full([], float("-inf"), tl.float32), tl.full([], 0, tl.int32)
    for start in range(0, size, block):
        ids, x = load_block(values, start, size, block)
        hashed = _mix(_mix(ids.to(tl.uint32) ^ key_low) ^ key_high)
        # -log(1 - u), from whichever of u and 1 - u float32 holds precisely.
        u = (hashed.to(tl.float32) + 0.5) * 2.3283064365386963e-10
        rest = (
            (hashed ^ tl.full([], 0xFFFFFFFF, tl.uint32)).to(tl.float32) + 0.5
        ) * 2.3283064365386963e-10
        series = u * (1 + u * (0.5 + u * (0.33333334 + u * (0.25 + u * 0.2))))
        waiting = tl.where(u < 0.05, series, -tl.log(tl.minimum(rest, 0.99)))
        score = tl.where(x >= floor, (x - peak) * rate - tl.log(waiting), float("-inf"))
        high = tl.max(score)
        token = tl.where(high > best, tl.min(tl.where(score == high, ids, size)), token)
        best = tl.maximum(best, high)
    return token


# One binary serves every vocabulary, so the one that is checked at start-up is the one that runs.
@triton.jit(do_not_specialize=["logits", "size"])
def sample_kernel(
    logits, edited, settings, results, size, settings_width, results_width, block: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    settings += row * settings_width
    results += row * results_width
    raw = logits + row * size
    source = tl.load(settings + at.EDITED_ROW).to(tl.int64)
    values = raw
    if source >= 0:
        values = edited + source * size
    temperature, mode = tl.load(settings + at.TEMPERATURE), tl.load(settings + at.MODE)
    peak, token = _peak(values, size, block)
    if peak == float("inf"):
        token = tl.full([], at.NOT_FINITE, tl.int32)
    elif peak == float("-inf"):
        token = tl.full([], at.ALL_BANNED, tl.int32)
    else:
        floor, one = tl.full([], float("-inf"), tl.float32), tl.full([], 1, tl.float32)
        scale = tl.where(temperature > 0, temperature, 1.0)
        rate = tl.maximum((1 / tl.maximum(scale, 1e-37)).to(tl.float32), 1e-30)
        if temperature > 0:
            top_k = tl.load(settings + at.TOP_K)
            top_p, min_p = tl.load(settings + at.TOP_P), tl.load(settings + at.MIN_P)
            if top_k > 0:
                floor = floor_for_weight(values, size, peak, one * 0, floor, top_k, block)
            if top_p < 1:
                wanted = top_p * weight_above(values, size, peak, rate, floor, block)
                floor = floor_for_weight(values, size, peak, rate, floor, wanted, block)
            if min_p > 0:
                floor = tl.maximum(floor, floor_within(peak, temperature * tl.log(min_p)))
            key_low = tl.load(settings + at.KEY_LOW).to(tl.int64).to(tl.uint32)
            key_high = tl.load(settings + at.KEY_HIGH).to(tl.int64).to(tl.uint32)
            token = _draw(values, size, peak, rate, floor, key_low, key_high, block)
        if mode != at.NO_LOGPROB:
            if mode == at.RAW:
                values, rate, scale = raw, one, one.to(tl.float64)
                if source >= 0:
                    peak, _unused = _peak(raw, size, block)
            floor = tl.where(mode == at.PROCESSED, floor, float("-inf"))
            log_total = tl.log(weight_above(values, size, peak, rate, floor, block))
            distance = (tl.load(values + token) - peak).to(tl.float64)
            tl.store(results + at.LOGPROB, distance / scale - log_total)
            tl.store(results + at.PEAK, peak.to(tl.float64))
            tl.store(results + at.SCALE, scale)
            tl.store(results + at.LOG_TOTAL, log_total)
            tl.store(results + at.FLOOR, floor.to(tl.float64))
    tl.store(results + at.TOKEN, token.to(tl.float64))
