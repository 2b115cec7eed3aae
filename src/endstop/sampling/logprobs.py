"""Reading logprobs off a row of logits."""

import math

import torch

from endstop.contract.completion import TopLogprobs


def top_logprobs(logprobs: torch.Tensor, count: int) -> TopLogprobs:
    """The likeliest tokens of one row, lowest id first among ties, less those with no mass."""
    lowest = logprobs.topk(min(count, len(logprobs))).values[-1]
    token_ids = ((logprobs >= lowest) & (logprobs > -math.inf)).nonzero()[:, 0]
    order = logprobs[token_ids].argsort(descending=True, stable=True)[:count]
    return dict(zip(token_ids[order].tolist(), logprobs[token_ids[order]].tolist(), strict=True))
