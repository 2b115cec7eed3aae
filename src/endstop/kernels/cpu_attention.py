"""Attention that reads the pages where they lie, for prefill and decoding on the CPU.

A task is one KV head, and a *block* of tokens whose sequences begin with the same pages: a stretch
of a prompt, or the samples of one. Those pages are read once for all the block's query heads, as a
matrix product. Each query still meets its own keys in their order, so its result is the same bits
in any block.

A page of keys is stored as [dim, 16], which is a panel of cpu_tile.py. Values are [slots, dim].
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from endstop.contract.model_input import PAGE_TOKENS
from endstop.kernels.cpu import (
    LOG2_E,
    Array,
    Share,
    allocating,
    as_written,
    exp2,
    inner,
    parallel,
    peak_of,
)
from endstop.kernels.cpu_tile import PANEL, multiply_pair, widen

assert PAGE_TOKENS == PANEL

BLOCK_TOKENS = 16
# A row of `tokens`: a place in the batch, a position, a row of the page table, and a cache slot.
PLACE, POSITION, SEQUENCE, SLOT = range(4)
# A *visit* is some query rows reading some keys of one page.
_FIRST_ROW, _END_ROW, _START, _COUNT, _SLOT, _VISIT_WIDTH = range(6)
_LONGEST_RUN = 64  # values that stay in the L1 cache while the rows pass


class Plan(NamedTuple):
    """One step's tokens. Every layer uses the same."""

    tokens: Array  # [tokens, 4], block after block
    blocks: Array  # [blocks, 3]: a start and a stop in `tokens`, and how many keys these share
    page_table: Array


# The scale, the window or 0, the soft cap or 0, and the sinks: [heads], or empty.
Scoring = tuple[float, int, float, Array]
Scratch = tuple[Array, Array, Array, Array, Array]


@parallel
def attend(
    query: Array,  # [tokens, heads, dim]
    key: Array,  # [tokens, kv_heads, dim], in the cache's dtype
    value: Array,
    key_cache: Array,  # [kv_heads, slots, dim], in float32 or as bfloat16's bits
    value_cache: Array,
    plan: Plan,
    scoring: Scoring,
    output: Array,  # [tokens, heads, value_dim]
    lanes: int,
) -> None:
    for token in range(len(plan.tokens)):
        place = plan.tokens[token, PLACE]
        store(key[place], value[place], key_cache, value_cache, plan.tokens[token, SLOT])
    for lane in prange(lanes):
        scratch = make_scratch(plan, query.shape[1] // len(key_cache), key.shape[2], value.shape[2])
        share = np.int64(lane), lanes
        attend_share(query, key_cache, value_cache, plan, scoring, scratch, output, share)


@allocating
def make_scratch(plan: Plan, group: int, dim: int, value_dim: int) -> Scratch:
    rows, pages = min(BLOCK_TOKENS, len(plan.tokens)) * group, plan.page_table.shape[1]
    queries, mixed = np.empty((rows, dim), np.float32), np.empty((rows, value_dim), np.float32)
    scores = np.empty((rows, (pages | 1) * PAGE_TOKENS), np.float32)  # odd, against cache conflicts
    visits = np.empty((BLOCK_TOKENS * pages, _VISIT_WIDTH), np.int64)
    return queries, scores, mixed, np.empty(rows, np.float32), visits


@inner
def store(key: Array, value: Array, key_cache: Array, value_cache: Array, slot: int) -> None:
    """One token's: [kv_heads, dim]."""
    dim = key.shape[1]
    for head in range(len(key_cache)):
        column = key_cache[head].reshape(-1)[_key_page(slot, dim) + slot % PAGE_TOKENS :]
        for d in range(dim):
            column[d * PAGE_TOKENS] = key[head, d]
        for d in range(value.shape[1]):
            value_cache[head, slot, d] = value[head, d]


@inner
def attend_share(
    query: Array,  # it may have more heads than `output`, which are left alone
    key_cache: Array,
    value_cache: Array,
    plan: Plan,
    scoring: Scoring,
    scratch: Scratch,
    output: Array,
    share: Share,
) -> None:
    """In a task, each of a token's `group` query heads is a row."""
    scale, window, softcap, sinks = scoring
    queries, scores, mixed, totals, visits = scratch
    kv_heads, group = len(key_cache), output.shape[1] // len(key_cache)
    for task in range(share[0], len(plan.blocks) * kv_heads, share[1]):
        block, kv_head = plan.blocks[task // kv_heads], task % kv_heads
        tokens, first_head = plan.tokens[block[0] : block[1]], kv_head * group
        own = visits[: _list_visits(tokens, block[2], plan.page_table, window, group, visits)]
        for row in range(len(tokens) * group):
            source = query[tokens[row // group, PLACE], first_head + row % group]
            for d in range(len(source)):
                queries[row, d] = source[d] * np.float32(scale)
            for d in range(mixed.shape[1]):
                mixed[row, d] = 0
        _score(queries, key_cache[kv_head], own, scores)
        for row in range(len(tokens) * group):
            position = tokens[row // group, POSITION]
            sink = sinks[first_head + row % group] if len(sinks) else np.float32(-math.inf)
            visible = scores[row][_first_key(position, window) : position + 1]
            totals[row] = _weigh(visible, np.float32(softcap), sink)
        _mix(scores, value_cache[kv_head], own, mixed)
        for row in range(len(tokens) * group):
            target = output[tokens[row // group, PLACE], first_head + row % group]
            for d in range(len(target)):
                target[d] = mixed[row, d] / totals[row]


@inner
def _key_page(slot: int, dim: int) -> int:
    return (slot - slot % PAGE_TOKENS) * dim


@inner
def _first_key(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@inner
def _list_visits(
    tokens: Array, shared: int, page_table: Array, window: int, group: int, visits: Array
) -> int:
    """Each token's keys before the pages that all of them see, those pages, and its keys after."""
    low = 0
    for token in range(len(tokens)):
        low = max(low, _first_key(tokens[token, POSITION], window))
    low, high = low + -low % PAGE_TOKENS, shared - shared % PAGE_TOKENS
    if low >= high:
        low = high = 0
    count = 0
    for stretch in range(-len(tokens), len(tokens) + 1):
        token = max(0, abs(stretch) - 1)
        position, pages = tokens[token, POSITION], page_table[tokens[token, SEQUENCE]]
        first = _first_key(position, window)
        if stretch == 0:
            rows, start, stop = len(tokens) * group, low, high
        elif stretch < 0:
            rows, start, stop = group, first, low
        else:
            rows, start, stop = group, max(first, high), position + 1
        while start < stop:
            visit, offset = visits[count], start % PAGE_TOKENS
            visit[_FIRST_ROW], visit[_END_ROW] = token * group, token * group + rows
            visit[_START], visit[_COUNT] = start, min(stop - start, PAGE_TOKENS - offset)
            visit[_SLOT] = pages[start // PAGE_TOKENS] * PAGE_TOKENS + offset
            start, count = start + visit[_COUNT], count + 1
    return count


@inner
def _same_rows(visits: Array, one: int, two: int) -> bool:
    return (
        two < len(visits)
        and visits[one, _FIRST_ROW] == visits[two, _FIRST_ROW]
        and visits[one, _END_ROW] == visits[two, _END_ROW]
    )


@inner
def _score(queries: Array, keys: Array, visits: Array, scores: Array) -> None:
    """Of whole pages. What an unwritten slot gives is never read."""
    one, last, dim = 0, len(visits) - 1, queries.shape[1]
    while one <= last:
        two = one + _same_rows(visits, one, one + 1)
        a, b, c, d = (
            visits[one],
            visits[two],
            visits[min(two + 1, last)],
            visits[min(two + 2, last)],
        )
        rows = slice(a[_FIRST_ROW], a[_END_ROW])
        pages = _key_page(a[_SLOT], dim), _key_page(b[_SLOT], dim)
        upcoming = _key_page(c[_SLOT], dim), _key_page(d[_SLOT], dim)
        columns = a[_START] - a[_START] % PAGE_TOKENS, b[_START] - b[_START] % PAGE_TOKENS
        multiply_pair(queries[rows], keys, PANEL, pages, upcoming, scores[rows], columns, False)
        one = two + 1


@inner
def _weigh(scores: Array, softcap: np.float32, sink: np.float32) -> np.float32:
    """Turns scores into weights in place, and returns their total: NaN if a score is."""
    if softcap:
        for i in range(len(scores)):
            fall = exp2(abs(scores[i]) * (np.float32(-2 * LOG2_E) / softcap))
            capped = softcap * (np.float32(1) - fall) / (np.float32(1) + fall)  # softcap * tanh
            scores[i] = math.copysign(capped, scores[i]) + scores[i] * np.float32(0)
    peak = peak_of(scores)
    peak = sink if sink > peak else peak
    total = np.float32(math.exp(sink - peak)) + peak * np.float32(0)
    for i in range(len(scores)):
        scores[i] = exp2((scores[i] - peak) * np.float32(LOG2_E))
        total += scores[i]
    return total


@inner
def _mix(weights: Array, values: Array, visits: Array, mixed: Array) -> None:
    """Adds up the weighted values. Pages that follow each other in the cache go as one run."""
    dim, one = values.shape[1], 0
    in_panels = dim - dim % PANEL
    while one < len(visits):
        start, count, slot = visits[one, _START], visits[one, _COUNT], visits[one, _SLOT]
        rows, after = slice(visits[one, _FIRST_ROW], visits[one, _END_ROW]), one + 1
        while (
            count < _LONGEST_RUN
            and _same_rows(visits, one, after)
            and visits[after, _SLOT] == slot + count
        ):
            count, after = count + visits[after, _COUNT], after + 1
        own, out = weights[rows, start : start + count], mixed[rows]
        ahead = visits[min(after, len(visits) - 1), _SLOT] * dim
        for left in range(0, in_panels, 2 * PANEL):
            right = min(left + PANEL, in_panels - PANEL)
            panels = slot * dim + left, slot * dim + right
            upcoming = ahead + left * count, ahead + right * count
            multiply_pair(own, values, dim, panels, upcoming, out, (left, right), True)
        for row in range(len(own) if in_panels < dim else 0):
            for key in range(count):
                for d in range(in_panels, dim):
                    out[row, d] = _add_product(out[row, d], own[row, key], values[slot + key, d])
        one = after


@as_written
def _add_product(total: np.float32, weight: np.float32, stored: Any) -> np.float32:
    return total + weight * widen(stored)
