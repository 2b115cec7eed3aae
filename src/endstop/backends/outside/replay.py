"""An engine's own replay data, in the contract's form."""

import numpy as np
from numpy.typing import NDArray

from endstop.backends.outside.dialect import Leg
from endstop.contract.errors import engine_fault
from endstop.contract.layers import is_in_use
from endstop.contract.params import Kind, SamplingParams
from endstop.contract.replay import UNKNOWN_EXPERT, as_kept_set
from endstop.contract.sample import Chunk


def cuts_tokens(params: SamplingParams) -> bool:
    """Whether a kept set can be less than the vocabulary."""
    return bool(params.min_tokens) or is_in_use(params, Kind.FILTER, Kind.BAN, Kind.CONSTRAINT)


def read_masks(chunk: Chunk, leg: Leg, vocab_size: int) -> None:
    """A leg that asks for none has nothing that cuts."""
    masks = chunk.kept_sets or []
    if not leg.params.return_kept_sets:
        chunk.kept_sets = [()] * len(chunk.token_ids)
    elif len(masks) == len(chunk.token_ids):
        chunk.kept_sets = [as_kept_set(sorted(mask or ()), vocab_size) for mask in masks]
    else:
        raise engine_fault("The engine did not give a sampling mask for each token. Check its log.")


def add_routed_experts(chunk: Chunk, leg: Leg, rows: NDArray[np.integer]) -> None:
    """To the one chunk of a leg. `rows` may begin at position 0, if the engine cannot skip any."""
    fed = len(leg.prompt_token_ids) + len(chunk.token_ids) - 1
    if chunk.token_ids and len(rows) in (fed, fed - leg.params.routed_experts_start):
        experts = rows.astype(np.int16)
        if experts.shape[2] > 1:  # engines leave a dense layer at 0, which no router would choose
            experts[(experts == 0).all(2)] = UNKNOWN_EXPERT
        chunk.set_routed_experts(experts)
