"""The sampler and the finish reasons in Triton: one program for each row, and for each run."""

import torch
import triton
import triton.language as tl

from endstop.kernels import layout as at
from endstop.kernels.triton_cache import give_triton_a_folder

BLOCK = 4096

give_triton_a_folder()


def sample_rows(
    logits: torch.Tensor, edited: torch.Tensor, settings: torch.Tensor, results: torch.Tensor
) -> None:
    size = logits.shape[1]
    block = min(BLOCK, max(16, triton.next_power_of_2(size)))
    sizes = size, settings.shape[1], results.shape[1], block
    with torch.cuda.device_of(logits):  # Triton launches on the thread's current device
        sample_kernel[(len(logits),)](logits, edited, settings, results, *sizes, num_warps=8)


def judge_runs(
    token_ids: torch.Tensor, drafted: torch.Tensor, runs: torch.Tensor, *rest: torch.Tensor
) -> None:
    with torch.cuda.device_of(token_ids):
        finish_kernel[(len(runs),)](token_ids, drafted, runs, *rest, num_warps=1)


@triton.jit
def _ordered(bits):
    """Maps a float's bits to an integer that orders as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _load(values, start, size, block: tl.constexpr):
    ids = start + tl.arange(0, block)
    return ids, tl.load(values + ids, mask=ids < size, other=float("-inf"))


@triton.jit
def _peak(values, size, block: tl.constexpr):
    """The highest logit, or infinity if any is NaN, and the lowest id that has it."""
    peak, token = tl.full([], float("-inf"), tl.float32), tl.full([], 0, tl.int32)
    for start in range(0, size, block):
        ids, x = _load(values, start, size, block)
        x = tl.where(x != x, float("inf"), x)
        high = tl.max(x)
        token = tl.where(high > peak, tl.min(tl.where(x == high, ids, size)), token)
        peak = tl.maximum(peak, high)
    return peak, token


@triton.jit
def _weight_above(values, size, peak, rate, floor, block: tl.constexpr):
    """The sum of exp((x - peak) * rate) over the finite x >= floor. At rate 0 it counts."""
    total = tl.zeros([block], tl.float32)
    for start in range(0, size, block):
        _, x = _load(values, start, size, block)
        kept = (x >= floor) & (x > float("-inf"))
        total += tl.where(kept, tl.exp(tl.where(kept, x - peak, 0.0) * rate), 0.0)
    return tl.sum(total)


@triton.jit
def _select(values, size, peak, rate, floor, wanted, block: tl.constexpr):
    """The highest floor above which the weight reaches `wanted`, by bisecting the bit patterns."""
    low = _ordered(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _ordered(peak.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        trial = _ordered(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        enough = _weight_above(values, size, peak, rate, trial, block) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return _ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _mix(word):
    word = (word ^ (word >> 16)) * tl.full([], at.MIX_1, tl.uint32)
    word = (word ^ (word >> 13)) * tl.full([], at.MIX_2, tl.uint32)
    return word ^ (word >> 16)


@triton.jit
def _draw(values, size, peak, rate, floor, key_low, key_high, block: tl.constexpr):
    best, token = tl.full([], float("-inf"), tl.float32), tl.full([], 0, tl.int32)
    for start in range(0, size, block):
        ids, x = _load(values, start, size, block)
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


@triton.jit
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
            top_k = tl.load(settings + at.TOP_K).to(tl.float32)
            top_p, min_p = tl.load(settings + at.TOP_P), tl.load(settings + at.MIN_P)
            if top_k > 0:
                floor = _select(values, size, peak, one * 0, floor, top_k, block)
            if top_p < 1:
                wanted = (top_p * _weight_above(values, size, peak, rate, floor, block)).to(
                    tl.float32
                )
                floor = _select(values, size, peak, rate, floor, wanted, block)
            if min_p > 0:
                floor = tl.maximum(floor, (peak + temperature * tl.log(min_p)).to(tl.float32))
            key_low = tl.load(settings + at.KEY_LOW).to(tl.int64).to(tl.uint32)
            key_high = tl.load(settings + at.KEY_HIGH).to(tl.int64).to(tl.uint32)
            token = _draw(values, size, peak, rate, floor, key_low, key_high, block)
        if mode != at.NO_LOGPROB:
            if mode == at.RAW:
                values, rate, scale = raw, one, one.to(tl.float64)
                if source >= 0:
                    peak, _unused = _peak(raw, size, block)
            floor = tl.where(mode == at.PROCESSED, floor, float("-inf"))
            log_total = tl.log(_weight_above(values, size, peak, rate, floor, block))
            distance = (tl.load(values + token) - peak).to(tl.float64)
            tl.store(results + at.LOGPROB, distance / scale - log_total)
            tl.store(results + at.PEAK, peak.to(tl.float64))
            tl.store(results + at.SCALE, scale)
            tl.store(results + at.LOG_TOTAL, log_total.to(tl.float64))
            tl.store(results + at.FLOOR, floor.to(tl.float64))
    tl.store(results + at.TOKEN, token.to(tl.float64))


@triton.jit
def _step(nodes, state, byte):
    """Walks the siblings, and at their end falls back, until a child has the byte."""
    child = tl.load(nodes + state * at.NODE_WIDTH + at.NODE_CHILD)
    missed = (child != 0) & (tl.load(nodes + child * at.NODE_WIDTH + at.NODE_BYTE) != byte)
    while missed | ((child == 0) & (state != 0)):
        if missed:
            child = tl.load(nodes + child * at.NODE_WIDTH + at.NODE_SIBLING)
        else:
            state = tl.load(nodes + state * at.NODE_WIDTH + at.NODE_FALLBACK)
            child = tl.load(nodes + state * at.NODE_WIDTH + at.NODE_CHILD)
        missed = (child != 0) & (tl.load(nodes + child * at.NODE_WIDTH + at.NODE_BYTE) != byte)
    return child


@triton.jit
def finish_kernel(token_ids, drafted, runs, tables, byte_starts, token_bytes, judgements):
    run = runs + tl.program_id(0) * at.RUN_WIDTH
    table = tables + tl.load(run + at.TABLE)
    stop_id_count = tl.load(table)
    nodes = table + 1 + stop_id_count
    state, first = tl.load(run + at.STATE), tl.load(run + at.FIRST)
    kept, reason = tl.full([], 0, tl.int32), tl.full([], at.GOES_ON, tl.int32)
    goes_on = tl.load(run + at.COUNT) > 0
    while goes_on:
        token = tl.load(token_ids + first + kept)
        as_drafted = token == tl.load(drafted + first + kept)
        if token < 0:
            reason = tl.full([], at.FAILED, tl.int32)
        else:
            kept += 1
            length = tl.load(run + at.POSITION) + kept
            may_stop = length > tl.load(run + at.MIN_TOKENS)
            reason = tl.where(length == tl.load(run + at.MAX_TOKENS), at.LENGTH, reason)
            for place in range(tl.load(byte_starts + token), tl.load(byte_starts + token + 1)):
                state = _step(nodes, state, tl.load(token_bytes + place).to(tl.int32))
                matches = tl.load(nodes + state * at.NODE_WIDTH + at.NODE_MATCHES) != 0
                reason = tl.where(matches & may_stop, at.STOP_STRING, reason)
            for place in range(stop_id_count):
                reason = tl.where(token == tl.load(table + 1 + place), at.STOP_ID, reason)
        goes_on = (reason == at.GOES_ON) & as_drafted & (kept < tl.load(run + at.COUNT))
    judgement = judgements + tl.program_id(0) * at.JUDGEMENT_WIDTH
    tl.store(judgement + at.KEPT, kept)
    tl.store(judgement + at.REASON, reason)
    tl.store(judgement + at.NEW_STATE, state)
