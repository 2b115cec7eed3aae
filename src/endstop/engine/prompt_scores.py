"""Prompt logprobs. The sampler scores them, so they are the bits that it gives a sampled token."""

import math

import torch

from endstop.engine.sequence import Sequence, Span
from endstop.sampling.batch import SampleKernel, sample_batch
from endstop.sampling.row import Draw, Row, raw_scoring
from endstop.sampling.transfer import take_rows

_NOT_A_NUMBER = Draw(0, math.nan)


def score_prompts(spans: list[Span[Sequence]], logits: torch.Tensor, kernel: SampleKernel) -> None:
    """Records those of a whole step, from one batch, so that no token waits for the device."""
    owners, numbers, rows, first_row = list[Sequence](), list[int](), list[Row](), 0
    for span in spans:
        if (top_count := span.sequence.sample.params.prompt_logprobs) is not None:
            predicted = span.sequence.token_ids[span.first_logit + 1 : span.stop + 1]
            rows += [Row(raw_scoring(top_count), forced=token) for token in predicted]
            numbers += range(first_row, first_row + len(predicted))
            owners += [span.sequence] * len(predicted)
        first_row += span.logit_count
    if not rows:
        return
    draws = sample_batch(take_rows(logits, numbers), rows, kernel).to_host()
    for sequence, draw in zip(owners, draws, strict=True):
        scored = draw if isinstance(draw, Draw) else _NOT_A_NUMBER
        assert scored.logprob is not None
        sequence.prompt_logprobs.append(scored.logprob)
        if sequence.sample.params.prompt_logprobs:
            sequence.prompt_top_logprobs.append(scored.top_logprobs or {})
