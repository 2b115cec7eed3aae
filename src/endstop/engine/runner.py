"""What the engine asks of a model runner."""

from typing import Protocol

import torch

from endstop.engine.sequence import Spans


class Runner(Protocol):
    """Runs the model's forward pass for one step, and owns the KV cache's tensors."""

    name: str
    splits_prompts: bool  # whether it supports chunked prefill
    is_batch_invariant: bool  # whether a token's logits are the same bits in any step

    @property
    def bytes_per_token(self) -> int:
        """The size of one token's cache. Known after a first run."""

    def reserve(self, page_count: int) -> None:
        """Make room for this many pages, and forget what the cache held."""

    def run(self, spans: Spans) -> torch.Tensor:
        """Extend each sequence's cache, and return the wanted logits: [rows, vocabulary]."""
