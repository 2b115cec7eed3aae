"""Attention over paged keys and values, for many sequences packed into one row of tokens."""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from endstop.engine.pages import PAGE_TOKENS
from endstop.engine.sequence import Span, Spans, Tokens

# Decoding sequences attend together, padded to the longest. This bounds the padded copy.
_MAX_PADDED_TOKENS = 1 << 16


@dataclass(frozen=True, slots=True)
class Scoring:
    """How one layer turns dot products into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads]: a logit that takes mass and has no value


@dataclass(slots=True)
class _Group:
    """Spans of equal length that attend in one call."""

    rows: torch.Tensor  # [spans, queries]: each query's place in the packed batch
    slots: torch.Tensor  # [spans, keys]: each key's place in the cache
    ages: torch.Tensor  # [spans, 1, queries, keys]: query position less key position


class PagedAttention:
    """One step's attention. Every layer of the step uses the same instance."""

    def __init__(self, spans: Spans, device: torch.device) -> None:
        self._device = device
        alone: list[tuple[int, Span[Tokens]]] = []
        decoding: list[tuple[int, Span[Tokens]]] = []
        offset = 0
        for span in spans:
            (decoding if span.stop - span.start == 1 else alone).append((offset, span))
            offset += span.stop - span.start
        self._groups = [self._group([each]) for each in alone]
        decoding.sort(key=lambda each: -each[1].stop)
        while decoding:
            count = max(1, _MAX_PADDED_TOKENS // decoding[0][1].stop)
            self._groups.append(self._group(decoding[:count]))
            del decoding[:count]
        self._new_slots = torch.tensor(
            [
                span.sequence.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
                for span in spans
                for position in range(span.start, span.stop)
            ],
            device=device,
        )

    def __call__(
        self,
        query: torch.Tensor,  # [heads, tokens, dim]
        key: torch.Tensor,  # [kv_heads, tokens, dim]
        value: torch.Tensor,  # [kv_heads, tokens, value_dim]
        key_cache: torch.Tensor,  # [kv_heads, slots, dim]
        value_cache: torch.Tensor,  # [kv_heads, slots, value_dim]
        scoring: Scoring,
    ) -> torch.Tensor:  # [tokens, heads, value_dim]
        key_cache[:, self._new_slots] = key
        value_cache[:, self._new_slots] = value
        output = query.new_empty(query.shape[1], query.shape[0], value.shape[2])
        for group in self._groups:
            visible = group.ages >= 0
            if scoring.window:
                visible &= group.ages < scoring.window
            output[group.rows] = _attend(
                query[:, group.rows].transpose(0, 1),
                key_cache[:, group.slots].transpose(0, 1),
                value_cache[:, group.slots].transpose(0, 1),
                visible,
                scoring,
            ).transpose(1, 2)
        return output

    def _group(self, members: list[tuple[int, Span[Tokens]]]) -> _Group:
        offsets, spans = zip(*members, strict=True)
        width = max(len(span.sequence.pages) for span in spans)
        table = [span.sequence.pages + [0] * (width - len(span.sequence.pages)) for span in spans]
        queries = torch.arange(spans[0].stop - spans[0].start, device=self._device)
        keys = torch.arange(max(span.stop for span in spans), device=self._device)
        starts = torch.tensor([span.start for span in spans], device=self._device)[:, None]
        # Padding repeats a sequence's own last key: unwritten memory may hold NaN.
        own = torch.minimum(keys, starts + queries[-1])
        pages = torch.tensor(table, device=self._device).gather(1, own // PAGE_TOKENS)
        return _Group(
            rows=torch.tensor(offsets, device=self._device)[:, None] + queries,
            slots=pages * PAGE_TOKENS + own % PAGE_TOKENS,
            ages=((starts + queries)[:, None, :, None] - keys).int(),
        )


def _attend(
    query: torch.Tensor,  # [spans, heads, queries, dim]
    key: torch.Tensor,  # [spans, kv_heads, keys, dim]
    value: torch.Tensor,
    visible: torch.Tensor,  # [spans, 1, queries, keys]
    scoring: Scoring,
) -> torch.Tensor:
    if scoring.softcap is None and scoring.sinks is None:
        return scaled_dot_product_attention(
            query, key, value, visible, scale=scoring.scale, enable_gqa=True
        )
    sharing = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    scores = (query @ key.transpose(2, 3)).float() * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores.masked_fill(~visible, -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = torch.logaddexp(total, scoring.sinks.float()[:, None, None])
    return (scores - total).exp().to(value.dtype) @ value
