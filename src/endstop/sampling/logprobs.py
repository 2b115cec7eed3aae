"""Reading logprobs off a row of logits."""

import math

import torch

from endstop.contract.completion import TopLogprobs


def top_logprobs(logprobs: torch.Tensor, count: int) -> TopLogprobs:
    """The likeliest tokens of one row, lowest id first among ties, less those with no mass."""
    values, ids = (each.tolist() for each in logprobs.topk(min(count + 1, len(logprobs))))
    if len(values) > count and values[-2] > values[-1]:  # no tie for the last place to search for
        ranked = sorted(zip(ids, values[:count], strict=False), key=lambda e: (-e[1], e[0]))
        return dict(ranked)
    lowest = values[-1]
    token_ids = ((logprobs >= lowest) & (logprobs > -math.inf)).nonzero()[:, 0]
    order = logprobs[token_ids].argsort(descending=True, stable=True)[:count]
    return dict(zip(token_ids[order].tolist(), logprobs[token_ids[order]].tolist(), strict=True))
