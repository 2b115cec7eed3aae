"""Attention over paged keys and values, for many sequences packed into one row of tokens."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention

from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.sequence import Span, Spans, Tokens
from endstop.kernels import cpu_attention
from endstop.sampling.transfer import index_tensor, to_device

# Decoding sequences attend together, padded to the longest. This bounds the padded copy.
_MAX_PADDED_TOKENS = 1 << 16
_LONGEST_IN_PLACE = 32  # past this, matrix products beat one query at a time
_NO_SINKS = np.empty(0, np.float32)


@dataclass(frozen=True, slots=True)
class Scoring:
    """How one layer turns dot products into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads]: attention sinks, logits with no value vector


@dataclass(slots=True)
class _Group:
    """Spans of equal length that attend in one call."""

    rows: torch.Tensor  # [spans, queries]: each query's place in the packed batch
    slots: torch.Tensor  # [spans, keys]: each key's place in the cache
    ages: torch.Tensor  # [spans, 1, queries, keys]: query position less key position


class PagedAttention:
    """One step's attention. Every layer of the step uses the same instance.

    With `in_place`, short spans go to a kernel that reads the pages where they lie. The rest are
    gathered for torch's attention.
    """

    def __init__(self, spans: Spans, device: torch.device, in_place: bool) -> None:
        self._device, self._in_place = device, in_place
        self._groups: list[_Group] = []
        decoding: list[tuple[int, Span[Tokens]]] = []
        slots: list[int] = []
        queries: list[tuple[int, int, int]] = []
        for number, span in enumerate(spans):
            positions = range(span.start, span.stop)
            if in_place and len(positions) <= _LONGEST_IN_PLACE:
                queries += [(token, at, number) for token, at in enumerate(positions, len(slots))]
            elif len(positions) == 1:
                decoding.append((len(slots), span))
            else:
                self._groups.append(self._group([(len(slots), span)]))
            slots += span.sequence.slots(span.start, span.stop)
        decoding.sort(key=lambda each: -each[1].stop)
        while decoding:
            count = max(1, _MAX_PADDED_TOKENS // decoding[0][1].stop)
            self._groups.append(self._group(decoding[:count]))
            del decoding[:count]
        self._new_slots = index_tensor(slots, device)
        if in_place:
            table = np.array(queries, np.int64).reshape(-1, 3), _page_table(spans), PAGE_TOKENS
            self._places = self._new_slots.numpy(), *table

    def __call__(
        self,
        query: torch.Tensor,  # [1, heads, tokens, dim]
        key: torch.Tensor,  # [1, kv_heads, tokens, dim]
        value: torch.Tensor,  # [1, kv_heads, tokens, value_dim]
        key_cache: torch.Tensor,  # [kv_heads, slots, dim]
        value_cache: torch.Tensor,  # [kv_heads, slots, value_dim]
        scoring: Scoring,
    ) -> torch.Tensor:  # [1, tokens, heads, value_dim]
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
        if self._in_place:
            cpu_attention.attend(
                *(np.ascontiguousarray(x.numpy()[0].swapaxes(0, 1)) for x in (query, key, value)),
                *(key_cache.numpy(), value_cache.numpy(), *self._places),
                *(float(scoring.scale), scoring.window or 0, float(scoring.softcap or 0)),
                _NO_SINKS if scoring.sinks is None else scoring.sinks.numpy(),
                output.numpy()[0],
                torch.get_num_threads(),
            )
        else:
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
        pages = to_device(_page_table(spans), self._device).gather(1, own // PAGE_TOKENS)
        return _Group(
            rows=offsets + queries,
            slots=pages * PAGE_TOKENS + own % PAGE_TOKENS,
            ages=((starts + queries)[:, None, :, None] - keys).int(),
        )


def _page_table(spans: Spans) -> NDArray[np.int64]:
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
