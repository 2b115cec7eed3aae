"""Runs a whole step as one row of tokens, with our attention in place of the model's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface

from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.attention import Attention, AttentionKind, LayerCache, Scoring
from endstop.engine.model import Model
from endstop.engine.sequence import Spans
from endstop.sampling.transfer import index_tensor

ATTENTION_NAME = "endstop"
# Tensors that models pass along to attention and that have no bearing on it.
_HARMLESS_TENSORS = {"position_ids", "cache_position", "logits_to_keep"}


class NotPackableError(Exception):
    """The model needs something that packed attention does not do."""


@dataclass
class _Step:
    attention: Attention
    layers: list[LayerCache]
    slot_count: int
    calls: int = field(default=0, init=False)


class PackedRunner:
    """One forward pass for all sequences, over the paged KV cache."""

    name = "packed"
    splits_prompts = True
    is_batch_invariant = False  # until a trial has shown it

    def __init__(self, model: Model, attention: AttentionKind) -> None:
        self._model, self._device, self.attention = model, model.device, attention
        # In the order of the attention calls. A layer's tensors are made at its first call.
        self.caches: list[LayerCache] = []
        self._slot_count = 0
        self.fused: Callable[..., torch.Tensor] | None = None  # in place of the model's forward

    @property
    def windows(self) -> list[int | None]:
        """The sliding window that each attention call has asked for."""
        return [layer.window for layer in self.caches]

    @property
    def bytes_per_token(self) -> int:
        total = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.caches)
        return total // self._slot_count

    def reserve(self, page_count: int) -> None:
        self._slot_count = page_count * PAGE_TOKENS
        for layer in self.caches:
            layer.keys = _empty_cache(layer.keys, self._slot_count)
            layer.values = _empty_cache(layer.values, self._slot_count)

    def run(self, spans: Spans) -> torch.Tensor:
        token_ids: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for span in spans:
            token_ids += span.token_ids
            positions += range(span.start, span.stop)
            wanted += range(len(token_ids) - span.logit_count, len(token_ids))
        device = self._device
        attention = self.attention(spans, device)
        if self.fused and spans[0].sequence.lora is None:  # an adapter swaps the model's modules
            return self.fused(token_ids, positions, wanted, attention)
        output = self._model(
            input_ids=index_tensor(token_ids, device)[None],
            position_ids=index_tensor(positions, device)[None],
            logits_to_keep=index_tensor(wanted, device),
            use_cache=False,
            endstop_step=_Step(attention, self.caches, self._slot_count),
        )
        logits: torch.Tensor = output.logits[0]
        return logits


def _empty_cache(like: torch.Tensor, slot_count: int) -> torch.Tensor:
    return like.new_empty(like.shape[0], slot_count, like.shape[2])


def _packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    endstop_step: _Step | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    step = endstop_step
    if step is None:
        raise NotPackableError("its layers do not pass keyword arguments on to attention")
    if step.calls == len(step.layers):
        unknown = {name for name, each in others.items() if isinstance(each, torch.Tensor)}
        if attention_mask is not None or unknown - _HARMLESS_TENSORS:
            raise NotPackableError("its attention takes a mask or a bias of its own")
        keys, values = (_empty_cache(each[0], step.slot_count) for each in (key, value))
        step.layers.append(LayerCache(keys, values, sliding_window))
    layer = step.layers[step.calls]
    step.calls += 1
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    output = step.attention(query, key, value, layer.keys, layer.values, scoring)
    return output, None


AttentionInterface.register(ATTENTION_NAME, _packed_attention)
