"""Attention that reads the pages where they lie, for decoding and drafts on the CPU."""

import math

import numpy as np
from numba import prange

from endstop.kernels.cpu import Array, exp2, parallel, serial

_LOG2_E = 1 / math.log(2)


@parallel
def attend(
    query: Array,  # [tokens, heads, dim]
    key: Array,  # [tokens, kv_heads, dim]
    value: Array,
    key_cache: Array,  # [kv_heads, slots, dim]
    value_cache: Array,
    new_slots: Array,  # [tokens]: every token's key and value are stored first
    queries: Array,  # [count, 3]: the token, its position, and its row of `page_table`
    page_table: Array,
    page_tokens: int,
    scale: float,
    window: int,  # 0 for none, and the same for `softcap`
    softcap: float,
    sinks: Array,  # [heads], or empty
    output: Array,  # [tokens, heads, value_dim]
    lanes: int,
) -> None:
    kv_heads = key.shape[1]
    _store(key, key_cache, new_slots)
    _store(value, value_cache, new_slots)
    sharing = query.shape[1] // kv_heads
    for lane in prange(lanes):
        scores = np.empty(page_table.shape[1] * page_tokens, np.float32)
        for task in range(lane, len(queries) * query.shape[1], lanes):
            token, position, row = queries[task // query.shape[1]]
            head = task % query.shape[1]
            start = max(0, position + 1 - window) if window else 0
            own = scores[: position + 1 - start]
            pages = page_table[row]
            _score(query[token, head], key_cache[head // sharing], pages, page_tokens, start, own)
            _weigh(own, scale, softcap, sinks[head] if len(sinks) else -math.inf)
            _mix(own, value_cache[head // sharing], pages, page_tokens, start, output[token, head])


@serial
def _store(new: Array, cache: Array, slots: Array) -> None:
    for token in range(len(new)):
        for head in range(new.shape[1]):
            source, target = new[token, head], cache[head, slots[token]]
            for d in range(len(source)):
                target[d] = source[d]


@serial
def _run_at(pages: Array, page_tokens: int, position: int, left: int) -> tuple[int, int]:
    """The slot of a position, and how many of the next `left` follow it in its page."""
    offset = position % page_tokens
    return pages[position // page_tokens] * page_tokens + offset, min(left, page_tokens - offset)


@serial
def _score(
    query: Array, keys: Array, pages: Array, page_tokens: int, start: int, out: Array
) -> None:
    done = 0
    while done < len(out):
        slot, count = _run_at(pages, page_tokens, start + done, len(out) - done)
        a = b = c = e = np.float32(0)
        if count >= 4:  # four keys at a time share the loads of the query
            w, x, y, z = keys[slot], keys[slot + 1], keys[slot + 2], keys[slot + 3]
            for d in range(len(query)):
                a += query[d] * w[d]
                b += query[d] * x[d]
                c += query[d] * y[d]
                e += query[d] * z[d]
            out[done], out[done + 1], out[done + 2], out[done + 3] = a, b, c, e
            done += 4
        else:
            w = keys[slot]
            for d in range(len(query)):
                a += query[d] * w[d]
            out[done] = a
            done += 1


@serial
def _weigh(scores: Array, scale: float, softcap: float, sink: float) -> None:
    """Softmax in place. A NaN score makes every weight NaN."""
    peak, check = np.float32(sink), np.float32(0)
    for i in range(len(scores)):
        scores[i] *= np.float32(scale)
        check += scores[i] * np.float32(0)
    for i in range(len(scores) if softcap else 0):
        scores[i] = math.tanh(scores[i] / softcap) * softcap
    for i in range(len(scores)):
        peak = scores[i] if scores[i] > peak else peak
    total = np.float32(math.exp(sink - peak)) + check
    for i in range(len(scores)):
        scores[i] = exp2((scores[i] - peak) * np.float32(_LOG2_E))
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total


@serial
def _mix(
    weights: Array, values: Array, pages: Array, page_tokens: int, start: int, out: Array
) -> None:
    out[:] = 0
    done = 0
    while done < len(weights):
        slot, count = _run_at(pages, page_tokens, start + done, len(weights) - done)
        if count >= 4:
            a, b, c, e = weights[done], weights[done + 1], weights[done + 2], weights[done + 3]
            w, x, y, z = values[slot], values[slot + 1], values[slot + 2], values[slot + 3]
            for d in range(len(out)):
                out[d] += a * w[d] + b * x[d] + c * y[d] + e * z[d]
            done += 4
        else:
            a, w = weights[done], values[slot]
            for d in range(len(out)):
                out[d] += a * w[d]
            done += 1
