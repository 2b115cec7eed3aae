"""Attention on a GPU: our Triton kernel, once it has given the same results as the reference.

None of torch's kernels serves. `scaled_dot_product_attention` takes no page table. `varlen_attn`
takes one, but has no soft-capping, sinks or float32. `flex_attention` is fused only under
`torch.compile`, which would compile again as the batch changes shape.
"""

import warnings
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.attention import (
    AttentionKind,
    GatheredAttention,
    Scoring,
    new_slots,
    page_table,
)
from endstop.engine.sequence import Span, Spans, Tokens
from endstop.sampling.transfer import index_tensor, to_device

if TYPE_CHECKING:
    from endstop.kernels.cuda_attention import Tiles

# How far one head's output may be from float32's, as a share of its length.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class TritonAttention:
    """Reads the pages where they lie. Spans of one token have a launch of their own."""

    def __init__(self, spans: Spans, device: torch.device) -> None:
        from endstop.kernels import cuda_attention  # Triton may be absent

        self._kernels, self._spans, self._device = cuda_attention, spans, device
        self._new_slots = index_tensor(new_slots(spans), device)
        self._page_table = to_device(page_table(spans), device)
        self._launches: dict[tuple[int, int], list[Tiles]] = {}  # layers may differ in shape

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        key_cache.index_copy_(1, self._new_slots, key[0])
        value_cache.index_copy_(1, self._new_slots, value[0])
        _, heads, tokens, dim = query.shape
        group = heads // key.shape[1]
        if (group, dim) not in self._launches:
            both = (self._tiles(query, group, decoding) for decoding in (True, False))
            self._launches[group, dim] = [tiles for tiles in both if tiles]
        output = query.new_empty(tokens, heads, value.shape[3])
        inputs = query[0], key_cache, value_cache, self._page_table
        settings = scoring.scale, scoring.window, scoring.softcap, scoring.sinks
        for tiles in self._launches[group, dim]:
            self._kernels.attend(*inputs, tiles, output, *settings)
        return output[None]

    def _tiles(self, query: torch.Tensor, group: int, decoding: bool) -> "Tiles | None":
        rows = self._kernels.rows_per_tile(query, group, decoding)
        table: list[tuple[int, ...]] = []
        place = longest = 0
        for number, span in enumerate(self._spans):
            count = span.stop - span.start
            if (count == 1) == decoding:
                firsts = range(0, count * group, rows)
                table += [(number, place, span.start, count, first) for first in firsts]
                longest = max(longest, span.stop)
            place += count
        if not table:
            return None
        table.reverse()  # a prompt's last tiles have the most keys, so they should start first
        on_device = to_device(np.array(table, np.int32), self._device)
        return self._kernels.Tiles(on_device, rows, longest)


@cache
def gpu_attention(device: torch.device, dtype: torch.dtype) -> AttentionKind:
    try:
        _check(device, dtype)
    except Exception as error:
        warnings.warn(
            f"The Triton attention kernel does not work on {device}, so slower torch code attends "
            f"instead: {type(error).__name__}: {error}",
            stacklevel=2,
        )
        return GatheredAttention
    return TritonAttention


def _check(device: torch.device, dtype: torch.dtype) -> None:
    """Decode and prefill over scattered pages: once with split keys, and once within a window."""
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    extents, page_count = [(530, 531), (3, 4), (510, 520)], 70
    free = torch.randperm(page_count, generator=generator).tolist()
    spans = [Span(Tokens([]), start, stop, stop) for start, stop in extents]
    for span in spans:
        span.sequence.pages = [free.pop() for _ in range(0, span.stop, PAGE_TOKENS)]
    tokens, slots = sum(stop - start for start, stop in extents), page_count * PAGE_TOKENS
    shapes = [(1, 6, tokens, 64), *[(1, 2, tokens, 64)] * 2, *[(2, slots, 64)] * 2, (6,)]
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def output(
        kind: AttentionKind, place: torch.device, precision: torch.dtype, window: int | None
    ) -> torch.Tensor:
        query, key, value, keys, values, sinks = (each.to(place, precision) for each in inputs)
        scoring = Scoring(scale=0.2, window=window, softcap=5.0, sinks=sinks)
        return kind(spans, place)(query, key, value, keys, values, scoring).cpu()

    for window in (None, 40):
        found = output(TritonAttention, device, dtype, window)
        expected = output(GatheredAttention, cpu, torch.float32, window)
        error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
        if not error <= TOLERANCES[dtype]:
            raise ArithmeticError(f"its output is off the reference's by {error:.2%}")
