"""The steps before temperature: bias, penalties and bans."""

import math
from collections import Counter

import torch

from endstop.sampling.row import Row


def edit_logits(logits: torch.Tensor, row: Row) -> None:
    """Edit one row, [vocabulary] in float32, in place."""
    params, device = row.params, logits.device

    def ids(tokens: list[int]) -> torch.Tensor:
        return torch.tensor(tokens, dtype=torch.int64, device=device)

    if params.logit_bias:
        logits[ids(list(params.logit_bias))] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = ids(list({*row.prompt_token_ids, *row.output_token_ids}))
        values, penalty = logits[seen].double(), params.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty).float()
    if params.presence_penalty or params.frequency_penalty:
        counts = Counter(row.output_token_ids)
        costs = [params.presence_penalty + params.frequency_penalty * n for n in counts.values()]
        logits[ids(list(counts))] -= logits.new_tensor(costs)
    # Bans subtract infinity, so that a ban cannot hide a NaN.
    if row.banned:
        logits[ids(list(row.banned))] -= math.inf
    if row.allowed is not None:
        allowed = torch.from_numpy(row.allowed[: len(logits)]).to(device)
        logits[: len(allowed)] += torch.where(allowed, 0.0, -math.inf)
        logits[len(allowed) :] -= math.inf
