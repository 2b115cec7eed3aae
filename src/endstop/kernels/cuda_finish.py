"""The finish reasons in Triton: one program for each run."""

import torch
import triton
import triton.language as tl

from endstop.kernels import layout as at
from endstop.kernels.triton_cache import give_triton_a_folder

give_triton_a_folder()


def judge_runs(
    token_ids: torch.Tensor, drafted: torch.Tensor, runs: torch.Tensor, *rest: torch.Tensor
) -> None:
    with torch.cuda.device_of(token_ids):  # Triton launches on the thread's current device
        finish_kernel[(len(runs),)](
            token_ids, drafted, runs, *rest, num_warps=1, enable_fp_fusion=True
        )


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
