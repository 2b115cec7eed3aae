"""What the sampler is told about one row of logits, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.contract.completion import TopLogprobs
from endstop.contract.layers import is_in_use
from endstop.contract.params import Kind, SamplingParams
from endstop.contract.replay import KeptSet


@dataclass(slots=True)
class Row:
    """The settings and history that apply to one row of logits."""

    params: SamplingParams  # resolved
    seed: int = 0
    position: int = 0  # counts output tokens
    prompt_token_ids: Sequence[int] = ()
    output_token_ids: Sequence[int] = ()
    banned: Sequence[int] = ()
    # [vocabulary]; ids past its end are banned
    allowed: NDArray[np.bool_] | torch.Tensor | None = None
    forced: int | None = None  # a token to score, in place of the draw

    @property
    def cuts_tokens(self) -> bool:
        return bool(self.banned) or self.allowed is not None or is_in_use(self.params, Kind.FILTER)


@dataclass(slots=True)
class Draw:
    """One sampled token, with the logprobs that were asked for."""

    token_id: int
    logprob: float | None = None
    top_logprobs: TopLogprobs | None = None
    kept_set: KeptSet = None


@cache
def raw_scoring(top_count: int = 0) -> SamplingParams:
    """For a row whose raw logprobs are wanted, and not its draw."""
    return SamplingParams(temperature=0, logprobs=top_count, logprobs_mode="raw")
