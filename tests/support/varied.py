"""Seeded requests over varied settings, and whether two engines' samples part at a near-tie."""

import asyncio
import random
from dataclasses import replace

import torch

from endstop import Request
from endstop.engine.mask_turn import MaskTurn
from endstop.engine.sequence import Sequence
from endstop.grammar.cache import GrammarCache
from endstop.prepare import prepare
from endstop.sampling.reference import sample_row
from tests.support import models

ROUNDING = 1e-3  # in a logit
PROMPTS = [
    *("Once upon a time", "def fibonacci(n):", "日本の首都は", "Red, green, red, green,"),
    [{"role": "user", "content": "Give me a number."}],
    [{"role": "user", "content": "Name a city, and say why you like it."}],
]
_CITY = {"properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
_FILTERS = [
    *({}, {"top_k": 40}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 20, "top_p": 0.8}),
    *({"top_p": 0.9, "min_p": 0.1}, {"top_k": 300, "top_p": 0.95, "min_p": 0.01}),
]
_EDITS = [
    *({}, {}, {"repetition_penalty": 1.3}, {"presence_penalty": 0.8, "frequency_penalty": 2.5}),
    *({"logit_bias": {2: 9, 101: 3}, "min_tokens": 9}, {"bad_words": ["the", "a time", "e"]}),
    {"stop": [".", "\n", "e "], "min_tokens": 4},
    {"regex": "[a-z]{2,9}( [a-z]{2,9}){0,3}", "min_tokens": 5},
    {"json_schema": _CITY, "repetition_penalty": 1.1},
    {"regex": r"(\w+\s?){1,200}", "max_tokens": 6},  # too ambiguous to be sent
]


def varied_requests(count, **settings):
    rng = random.Random(0)
    return [
        Request(
            rng.choice(PROMPTS),
            {"max_tokens": 24} | rng.choice(_FILTERS) | _EDITS[number % len(_EDITS)],
            temperature=rng.choice([0.005, 0.4, 0.7, 1.0, 1.0, 1.3, 2.5]),
            seed=rng.getrandbits(64),
            logprobs=rng.choice([0, 0, 3, 30]),
            logprobs_mode=rng.choice(["raw", "tempered", "processed"]),
            **settings,
        )
        for number in range(count)
    ]


def parts_at_a_near_tie(model, checkpoint, one, other):
    """Whether rounding in the plain model's logits can make the reference draw either token."""
    pairs = [*zip(one.token_ids, other.token_ids, strict=False)]
    place = next((place for place, (a, b) in enumerate(pairs) if a != b), None)
    if place is None:
        return False
    sample = prepare(checkpoint, 1 << 20, Request(one.prompt_token_ids, one.params)).sample
    sample = replace(sample, output_token_ids=tuple(one.token_ids[:place]))
    grammar = asyncio.run(GrammarCache(checkpoint).get(sample.params, sample.reasoning))
    sequence = Sequence(sample, grammar, checkpoint)
    [row] = sequence.rows([], MaskTurn())
    with torch.no_grad():
        logits = model(torch.tensor([sequence.token_ids])).logits[0, -1]
    noise = torch.rand(100, len(logits), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return set(pairs[place]) <= {sample_row(logits + ROUNDING * n, row).token_id for n in noise}


def differences(folder, checkpoint, ours, theirs):
    """For each pair with other tokens, whether it is a near-tie. And the others' logprob error."""
    model, near_ties, error = models.plain_model(folder), [], 0.0
    for one, other in zip(ours, theirs, strict=True):
        if (one.token_ids, one.text) != (other.token_ids, other.text):
            near_ties.append(parts_at_a_near_tie(model, checkpoint, one, other))
            continue
        # As an error in the logits, which a low temperature magnifies.
        scale = 1 if one.logprobs_mode == "raw" else min(1, one.params.temperature or 1)
        pairs = [*zip(one.logprobs, other.logprobs, strict=True)]
        for tops in zip(one.top_logprobs or (), other.top_logprobs or (), strict=True):
            pairs += zip(*(top.values() for top in tops), strict=False)
        error = max([error, *(scale * abs(a - b) for a, b in pairs)])
    return near_ties, error
