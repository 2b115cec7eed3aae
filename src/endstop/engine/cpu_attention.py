"""One step's attention on the CPU: which tokens the kernel takes together."""

import numpy as np
import torch

from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.attention import Scoring, page_table
from endstop.engine.sequence import Spans
from endstop.kernels import cpu_attention
from endstop.kernels.cpu import Array

DTYPES = (torch.float32, torch.bfloat16)
_NO_SINKS = np.empty(0, np.float32)


class CpuAttention:
    """Batch-invariant: a token's output is the same bits, whatever else the step holds."""

    def __init__(self, spans: Spans, device: torch.device) -> None:
        places = np.cumsum([0, *(span.stop - span.start for span in spans)]).tolist()
        tokens: list[tuple[int, int, int, int]] = []
        blocks: list[list[int]] = []  # start, stop, shared keys
        before: list[int] = []  # the pages of the span before
        # In this order, sequences with a common prefix are neighbours.
        for number, span in sorted(enumerate(spans), key=lambda each: each[1].sequence.pages):
            common, before = _common_keys(before, span.sequence.pages), span.sequence.pages
            for offset, slot in enumerate(span.sequence.slots(span.start, span.stop)):
                position = span.start + offset
                _join(blocks, len(tokens), position + 1, position if offset else common)
                tokens.append((places[number] + offset, position, number, slot))
        self.plan = cpu_attention.Plan(np.array(tokens), np.array(blocks), page_table(spans))

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        output = query.new_empty(
            1, query.shape[2], query.shape[1], value.shape[3], dtype=torch.float32
        )
        new = (_array(x)[0].swapaxes(0, 1) for x in (query.float(), key, value))
        sinks = _NO_SINKS if scoring.sinks is None else scoring.sinks.float().numpy()
        cpu_attention.attend(
            *map(np.ascontiguousarray, new),
            _array(key_cache),
            _array(value_cache),
            self.plan,
            (float(scoring.scale), scoring.window or 0, float(scoring.softcap or 0), sinks),
            output.numpy()[0],
        )
        return output.to(query.dtype)


def _common_keys(one: list[int], two: list[int]) -> int:
    """How many positions, from the first, two sequences keep in the same pages."""
    count = 0
    for ours, theirs in zip(one, two, strict=False):
        if ours != theirs:
            break
        count += PAGE_TOKENS
    return count


def _join(blocks: list[list[int]], token: int, keys: int, common: int) -> None:
    """Adds a token to the last block if that saves more reads than it loses, or begins a block."""
    if blocks:
        start, _, shared = blocks[-1]
        size, still_shared = token - start, min(shared, common, keys)
        if size < cpu_attention.BLOCK_TOKENS and size * still_shared > (size - 1) * shared:
            blocks[-1] = [start, token + 1, still_shared]
            return
    blocks.append([token, token + 1, keys])


def _array(tensor: torch.Tensor) -> Array:
    return (tensor if tensor.dtype == torch.float32 else tensor.view(torch.int16)).numpy()
