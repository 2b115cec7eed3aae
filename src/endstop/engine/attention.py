"""Attention over paged keys and values, for many sequences packed into one row of tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention

from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.sequence import Span, Spans, Tokens
from endstop.sampling.transfer import index_tensor, to_device

# Decoding sequences attend together, padded to the longest. This bounds the padded copy.
_MAX_PADDED_TOKENS = 1 << 16


@dataclass(frozen=True, slots=True)
class Scoring:
    """How one layer turns dot products into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads]: attention sinks, logits with no value vector


@dataclass
class LayerCache:
    """One layer's keys and values."""

    keys: torch.Tensor  # [kv_heads, slots, dim]
    values: torch.Tensor
    window: int | None


class Attention(Protocol):
    """One step's attention. Every layer of the step uses the same instance.

    A call stores all its keys and values before it attends, since spans may share new pages.
    How a page is laid out inside the cache is each implementation's own affair.
    """

    def __call__(
        self,
        query: torch.Tensor,  # [1, heads, tokens, dim]
        key: torch.Tensor,  # [1, kv_heads, tokens, dim]
        value: torch.Tensor,  # [1, kv_heads, tokens, value_dim]
        key_cache: torch.Tensor,  # [kv_heads, slots, dim]
        value_cache: torch.Tensor,  # [kv_heads, slots, value_dim]
        scoring: Scoring,
    ) -> torch.Tensor: ...  # [1, tokens, heads, value_dim]


AttentionKind = Callable[[Spans, torch.device], Attention]


@dataclass(slots=True)
class _Group:
    """Spans of equal length that attend in one call."""

    rows: torch.Tensor  # [spans, queries]: each query's place in the packed batch
    slots: torch.Tensor  # [spans, keys]: each key's place in the cache
    ages: torch.Tensor  # [spans, 1, queries, keys]: query position less key position


class GatheredAttention:
    """The reference, for any device and dtype. It copies each sequence's pages for torch."""

    def __init__(self, spans: Spans, device: torch.device) -> None:
        self._device = device
        self._groups: list[_Group] = []
        decoding: list[tuple[int, Span[Tokens]]] = []
        offset = 0
        for span in spans:
            if span.stop - span.start == 1:
                decoding.append((offset, span))
            else:
                self._groups.append(self._group([(offset, span)]))
            offset += span.stop - span.start
        decoding.sort(key=lambda each: -each[1].stop)
        while decoding:
            count = max(1, _MAX_PADDED_TOKENS // decoding[0][1].stop)
            self._groups.append(self._group(decoding[:count]))
            del decoding[:count]
        self._new_slots = index_tensor(new_slots(spans), device)

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
        key_cache[:, self._new_slots] = key[0]
        value_cache[:, self._new_slots] = value[0]
        for group in self._groups:
            visible = group.ages >= 0
            if scoring.window:
                visible &= group.ages < scoring.window
            output[0, group.rows] = _attend(
                query[0][:, group.rows].transpose(0, 1),
                key_cache[:, group.slots].transpose(0, 1),
                value_cache[:, group.slots].transpose(0, 1),
                visible,
                scoring,
            ).transpose(1, 2)
        return output

    def _group(self, members: list[tuple[int, Span[Tokens]]]) -> _Group:
        spans = [span for _, span in members]
        places = np.array([(offset, span.start) for offset, span in members], np.int64)
        offsets, starts = to_device(places, self._device).split(1, dim=1)
        queries = torch.arange(spans[0].stop - spans[0].start, device=self._device)
        keys = torch.arange(max(span.stop for span in spans), device=self._device)
        # Padding repeats a sequence's own last key: unwritten memory may hold NaN.
        own = torch.minimum(keys, starts + queries[-1])
        pages = to_device(page_table(spans), self._device).gather(1, own // PAGE_TOKENS)
        return _Group(
            rows=offsets + queries,
            slots=pages * PAGE_TOKENS + own % PAGE_TOKENS,
            ages=((starts + queries)[:, None, :, None] - keys).int(),
        )


def new_slots(spans: Spans) -> list[int]:
    """Where each of the step's tokens goes in the cache."""
    return [slot for span in spans for slot in span.sequence.slots(span.start, span.stop)]


def page_table(spans: Spans) -> NDArray[np.int64]:
    """[spans, pages], padded with page 0."""
    table = np.zeros((len(spans), max(len(span.sequence.pages) for span in spans)), np.int64)
    for row, span in zip(table, spans, strict=True):
        row[: len(span.sequence.pages)] = span.sequence.pages
    return table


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
