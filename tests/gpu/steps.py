"""Random steps of attention."""

import math
import random
from dataclasses import dataclass, replace

import torch

from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.attention import Scoring
from endstop.engine.sequence import Span, Tokens


@dataclass
class Step:
    spans: list
    tensors: list  # query, key, value, key_cache, value_cache
    scoring: Scoring

    def to(self, device, dtype=None):
        """A copy, with the same strides where the tensor is dense."""
        sinks = None if self.scoring.sinks is None else self.scoring.sinks.to(device)
        tensors = [each.to(device, dtype, copy=True) for each in self.tensors]
        return Step(self.spans, tensors, replace(self.scoring, sinks=sinks))

    def run(self, kind):
        return kind(self.spans, self.tensors[0].device)(*self.tensors, self.scoring)


def random_step(extents, dtype, shape, window=None, softcap=None, sinks=False, seed=0):
    """Spans from `start` to `stop` on scattered pages. Slots that hold no token hold NaN."""
    heads, kv_heads, dim, value_dim = shape
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def normal(*sizes):
        return torch.randn(sizes, generator=generator).to(dtype)

    page_count = 1 + sum(-(-stop // PAGE_TOKENS) for _, stop in extents)
    free = rng.sample(range(1, page_count), page_count - 1)
    spans = [Span(Tokens([]), start, stop, stop) for start, stop in extents]
    for span in spans:
        span.sequence.pages = [free.pop() for _ in range(0, span.stop, PAGE_TOKENS)]
    written = [slot for span in spans for slot in span.sequence.slots(0, span.start)]
    caches = []
    for size in (dim, value_dim):
        caches.append(torch.full((kv_heads, page_count * PAGE_TOKENS, size), math.nan, dtype=dtype))
        caches[-1][:, written] = normal(kv_heads, len(written), size)

    tokens, new = sum(stop - start for start, stop in extents), []
    for sizes in [(heads, tokens, dim), (kv_heads, tokens, dim), (kv_heads, tokens, value_dim)]:
        order = rng.choice([(0, 1, 2), (1, 0, 2), (1, 0, 2), (0, 2, 1)])  # in memory
        new.append(normal(*(sizes[axis] for axis in order)).permute(order)[None])
    scoring = Scoring(1.5 * dim**-0.5, window, softcap, 2 * normal(heads) if sinks else None)
    return Step(spans, new + caches, scoring)
