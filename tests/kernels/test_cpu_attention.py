import math
import random

import pytest
import torch

from endstop.engine.attention import GatheredAttention, Scoring
from endstop.engine.cpu_attention import CpuAttention
from endstop.engine.sequence import Span, Tokens

PAGES = 80


class Case:
    """Sequences that share prefixes of several lengths, with random queries, keys and values."""

    def __init__(self, seed, dtype=torch.float32):
        rng = self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.kv_heads, group = rng.choice([1, 2]), rng.choice([1, 2, 3, 7])
        self.dims = rng.choice([(5, 7), (16, 16), (24, 40), (64, 64), (48, 48)])
        free = rng.choice([list(range(PAGES)), rng.sample(range(PAGES), PAGES)])
        self.sequences, self.starts = [], []
        for _ in range(rng.randint(1, 6)):
            sequence = Tokens([])
            if self.sequences and rng.random() < 0.7:
                parent = rng.choice(self.sequences)
                sequence.pages = parent.pages[: rng.randint(0, len(parent.token_ids) // 16)]
            self.starts.append(16 * len(sequence.pages))
            sequence.token_ids = [0] * (self.starts[-1] + rng.choice([1, 2, 17, 40, 100]))
            while 16 * len(sequence.pages) < len(sequence.token_ids):
                sequence.pages.append(free.pop(0))
            self.sequences.append(sequence)
        shapes = zip([group, 1, 1], [self.dims[0], *self.dims], strict=True)
        self.by_slot = [
            torch.randn(1, n * self.kv_heads, 16 * PAGES, d).to(dtype) for n, d in shapes
        ]
        sinks = rng.choice([None, torch.randn(group * self.kv_heads)])
        self.scoring = Scoring(0.4, rng.choice([None, 1, 9, 50]), rng.choice([None, 2.0]), sinks)

    def prefill_then_decode(self):
        """All but each sequence's last token in one step, and then the last ones together."""
        ends = [
            (each, start, len(each.token_ids))
            for each, start in zip(self.sequences, self.starts, strict=True)
        ]
        prefill = [Span(each, start, stop - 1, 0) for each, start, stop in ends if start < stop - 1]
        return [*([prefill] if prefill else []), [Span(each, n - 1, n, 0) for each, _, n in ends]]

    def token_by_token(self):
        pairs = zip(self.sequences, self.starts, strict=True)
        return [
            [Span(s, at, at + 1, 0)] for s, start in pairs for at in range(start, len(s.token_ids))
        ]

    def outputs(self, kind, steps):
        """By slot. Unwritten memory may hold anything, so here it holds NaN."""
        new = self.by_slot[0].new_full
        caches = [new((self.kv_heads, 16 * PAGES, dim), math.nan) for dim in self.dims]
        found = new((16 * PAGES, self.by_slot[0].shape[1], self.dims[1]), 0)
        for spans in steps:
            slots = [slot for span in spans for slot in span.sequence.slots(span.start, span.stop)]
            inputs = [each[:, :, slots] for each in self.by_slot]
            found[slots] = kind(spans, torch.device("cpu"))(*inputs, *caches, self.scoring)[0]
        return found


def whole(case):
    pairs = zip(case.sequences, case.starts, strict=True)
    return [[Span(each, start, len(each.token_ids), 0) for each, start in pairs]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_equals_the_reference_and_is_the_same_bits_in_any_steps(dtype):
    for seed in range(60):
        case = Case(seed, dtype)
        ours, plain = (
            case.outputs(kind, whole(case)) for kind in (CpuAttention, GatheredAttention)
        )
        close = 2e-5 if dtype == torch.float32 else 0.1
        torch.testing.assert_close(ours, plain, atol=close, rtol=close)
        assert torch.equal(case.outputs(CpuAttention, case.token_by_token()), ours), seed
        assert torch.equal(case.outputs(CpuAttention, case.prefill_then_decode()), ours), seed


@pytest.mark.parametrize("poisoned", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_nan_reaches_the_tokens_that_see_it_and_no_other(poisoned, softcap):
    case = Case(0)
    case.sequences, case.starts = [Tokens([0] * 70)], [0]
    case.sequences[0].pages = list(range(5))
    case.scoring = Scoring(0.4, window=20, softcap=softcap)
    case.by_slot[poisoned][:, :, 21] = math.nan
    found = case.outputs(CpuAttention, whole(case))
    assert found.isnan().flatten(1).any(1).nonzero()[:, 0].tolist() == list(range(21, 41))
