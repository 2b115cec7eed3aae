"""The steps before temperature: bias, penalties and bans."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from endstop.sampling.row import Row
from endstop.sampling.transfer import to_device


def has_edits(row: Row) -> bool:
    params = row.params
    penalised = (
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )
    return bool(penalised or params.logit_bias or row.banned or row.allowed is not None)


def edit_logits(logits: torch.Tensor, row: Row, shared: dict[int, Any] | None = None) -> None:
    """Edit one row, [vocabulary] in float32, in place.

    The samples of a request have the same bias and prompt. `shared` keeps those as tensors, by
    their objects' ids, for the other rows of one batch.
    """
    params, shared = row.params, {} if shared is None else shared

    def tensor(values: ArrayLike, dtype: type = np.int64) -> torch.Tensor:
        return to_device(np.array(values, dtype), logits.device)

    if bias := params.logit_bias:
        if id(bias) not in shared:
            shared[id(bias)] = tensor([*bias]), tensor([*bias.values()], np.float32)
        logits.index_add_(0, *shared[id(bias)])
    if params.repetition_penalty != 1:
        if id(prompt := row.prompt_token_ids) not in shared:
            shared[id(prompt)] = tensor(prompt)
        # A token that comes twice is given the same new value twice.
        seen = torch.cat([shared[id(prompt)], tensor(row.output_token_ids)])
        values, penalty = logits[seen].double(), params.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty).float()
    if params.presence_penalty or params.frequency_penalty:
        token_ids, counts = np.unique(row.output_token_ids, return_counts=True)
        costs = params.presence_penalty + params.frequency_penalty * counts
        logits[tensor(token_ids)] -= tensor(costs, np.float32)
    # Bans subtract infinity, so that a ban cannot hide a NaN.
    if row.banned:
        logits[tensor(row.banned)] -= math.inf
    if row.allowed is not None:
        allowed = row.allowed[: len(logits)]
        if isinstance(allowed, np.ndarray):
            allowed = to_device(allowed, logits.device)
        logits[: len(allowed)] += torch.where(allowed, 0.0, -math.inf)
        logits[len(allowed) :] -= math.inf
