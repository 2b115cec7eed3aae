"""Runs any causal LM through its own attention and cache, one sequence at a time.

All use of transformers' cache API, which keeps moving, is in this file.
"""

import inspect
from collections.abc import Iterator
from typing import Any, Literal

import torch

from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine import rope
from endstop.engine.model import Model
from endstop.engine.sequence import Span, Spans, Tokens

# How a model's cache can be extended: by many tokens at once, by one, or not at all.
CacheUse = Literal["chunks", "tokens", "none"]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class NativeRunner:
    """One forward pass for each sequence, with the model's own KV cache."""

    name = "native"
    is_batch_invariant = False

    def __init__(self, model: Model, cache_use: CacheUse) -> None:
        self._model = model
        self._cache_use = cache_use
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), "cache")
        self._trims_logits = "logits_to_keep" in parameters
        config = model.config.get_text_config()
        self._rope_switch = rope.longrope_switch(config)
        is_dynamic = "dynamic" in rope.rope_types(config)
        self._dynamic_past = rope.trained_context(config) if is_dynamic else None
        has_fixed_angles = self._rope_switch is None and not is_dynamic
        self.splits_prompts = cache_use == "chunks" and has_fixed_angles
        _, cache = self._forward([0] * PAGE_TOKENS, None, 1)
        self.bytes_per_token = max(1, sum(t.nbytes for t in _tensors(cache)) // PAGE_TOKENS)

    def reserve(self, page_count: int) -> None:
        """Each sequence's cache grows by itself. The scheduler's page count bounds their sum."""

    def run(self, spans: Spans) -> torch.Tensor:
        return torch.cat([self._run(span) for span in spans])

    def _run(self, span: Span[Tokens]) -> torch.Tensor:
        sequence, token_ids = span.sequence, span.token_ids
        # LongRoPE changes every position's angles once a sequence outgrows its short context.
        stale = self._rope_switch is not None and span.start <= self._rope_switch < span.stop
        if stale or sequence.native_cache is None:
            sequence.native_cache, token_ids = None, sequence.token_ids[: span.start] + token_ids
            if self._dynamic_past and self._cache_use != "none":
                at_once = max(sequence.prompt_length, self._dynamic_past)
                sequence.native_cache, token_ids = self._replay(token_ids, at_once)
        cache = sequence.native_cache
        logits, sequence.native_cache = self._forward(token_ids, cache, span.logit_count)
        return logits

    def _replay(self, token_ids: list[int], at_once: int) -> tuple[Any, list[int]]:
        """The cache as decoding first made it, and the ids of the last pass, which is left to run.

        Under dynamic RoPE a key keeps the angles of the pass that made it, so one long pass after
        a preemption or a pause would give other tokens.
        """
        cache, passes = None, [token_ids[:at_once], *([token] for token in token_ids[at_once:])]
        for earlier in passes[:-1]:
            _, cache = self._forward(earlier, cache, 0)
        return cache, passes[-1]

    def _forward(self, token_ids: list[int], cache: Any, keep: int) -> tuple[torch.Tensor, Any]:
        arguments: dict[str, Any] = {"use_cache": self._cache_use != "none"}
        if cache is not None:
            arguments[self._cache_name] = cache
        if self._trims_logits:
            arguments["logits_to_keep"] = max(1, keep)
        if self._dynamic_past:
            rope.forget_longest_sequence(self._model)
        output = self._model(torch.tensor([token_ids], device=self._model.device), **arguments)
        logits = output.logits[0]
        return logits[len(logits) - keep :], output.get(self._cache_name)


def _tensors(value: Any, depth: int = 5) -> Iterator[torch.Tensor]:
    """The tensors inside a cache object of any class."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for part in value if isinstance(value, list | tuple) else fields.values():
            yield from _tensors(part, depth - 1)
