"""Prompt logprobs. The sampler scores them, so they are the bits that it gives a sampled token."""

import math
from functools import cache

import torch

from endstop.contract.params import SamplingParams
from endstop.engine.sequence import Sequence, Span
from endstop.sampling.batch import SampleKernel, sample_batch
from endstop.sampling.row import Draw, Row
from endstop.sampling.transfer import take_rows


class PromptScores:
    """One step's, in one batch. They stay on the device until `record`."""

    def __init__(
        self, spans: list[Span[Sequence]], logits: torch.Tensor, kernel: SampleKernel
    ) -> None:
        self._owners: list[Sequence] = []
        numbers, rows, first_row = list[int](), list[Row](), 0
        for span in spans:
            sequence = span.sequence
            if (top_count := sequence.sample.params.prompt_logprobs) is not None:
                predicted = sequence.token_ids[span.first_logit + 1 : span.stop + 1]
                rows += [Row(_scoring(top_count), forced=token) for token in predicted]
                numbers += range(first_row, first_row + len(predicted))
                self._owners += [sequence] * len(predicted)
            first_row += span.logit_count
        self._draws = sample_batch(take_rows(logits, numbers), rows, kernel) if rows else None

    def record(self) -> None:
        for sequence, draw in zip(
            self._owners, self._draws.to_host() if self._draws else (), strict=True
        ):
            scored = draw if isinstance(draw, Draw) else Draw(0, math.nan)
            sequence.prompt_logprobs.append(scored.logprob)  # type: ignore[arg-type]
            if sequence.sample.params.prompt_logprobs:
                sequence.prompt_top_logprobs.append(scored.top_logprobs or {})


@cache
def _scoring(top_count: int) -> SamplingParams:
    return SamplingParams(temperature=0, logprobs=top_count, logprobs_mode="raw")
