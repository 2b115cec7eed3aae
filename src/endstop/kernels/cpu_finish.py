"""Finish reasons on the CPU."""

from endstop.kernels import layout as at
from endstop.kernels.cpu import Array, inner, serial


@serial
def judge_runs(
    token_ids: Array,
    drafted: Array,  # for each token, the draft that the next row assumed
    runs: Array,
    tables: Array,
    byte_starts: Array,  # [vocabulary + 1], into `token_bytes`
    token_bytes: Array,
    judgements: Array,
) -> None:
    for number in range(len(runs)):
        run = runs[number]
        table = tables[run[at.TABLE] :]
        stop_ids, nodes = table[1 : 1 + table[0]], table[1 + table[0] :]
        state, kept, reason = run[at.STATE], 0, at.GOES_ON
        for place in range(run[at.FIRST], run[at.FIRST] + run[at.COUNT]):
            token = token_ids[place]
            if token < 0:
                reason = at.FAILED
                break
            kept += 1
            length = run[at.POSITION] + kept
            if length == run[at.MAX_TOKENS]:
                reason = at.LENGTH
            for byte in token_bytes[byte_starts[token] : byte_starts[token + 1]]:
                state = _step(nodes, state, byte)
                if nodes[state * at.NODE_WIDTH + at.NODE_MATCHES] and length > run[at.MIN_TOKENS]:
                    reason = at.STOP_STRING
            for stop_id in stop_ids:
                if token == stop_id:
                    reason = at.STOP_ID
            if reason != at.GOES_ON or token != drafted[place]:
                break
        judgement = judgements[number]
        judgement[at.KEPT], judgement[at.REASON], judgement[at.NEW_STATE] = kept, reason, state


@inner
def _step(nodes: Array, state: int, byte: int) -> int:
    while True:
        child = nodes[state * at.NODE_WIDTH + at.NODE_CHILD]
        while child and nodes[child * at.NODE_WIDTH + at.NODE_BYTE] != byte:
            child = nodes[child * at.NODE_WIDTH + at.NODE_SIBLING]
        if child or not state:
            return int(child)
        state = nodes[state * at.NODE_WIDTH + at.NODE_FALLBACK]
