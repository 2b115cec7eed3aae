"""The contract's sampling rules, one row at a time, written to be read."""

import math

import torch

from endstop.contract.errors import ALL_BANNED, NOT_FINITE, SamplingError
from endstop.contract.params import SamplingParams
from endstop.contract.replay import as_kept_set
from endstop.sampling.edits import edit_logits
from endstop.sampling.logprobs import top_logprobs
from endstop.sampling.noise import gumbel_noise
from endstop.sampling.row import Draw, Row


def sample_row(logits: torch.Tensor, row: Row) -> Draw:
    """Draw from one row of logits: [vocabulary]."""
    params = row.params
    edited = logits.to(torch.float32, copy=True)
    edit_logits(edited, row)
    peak = float(edited.max())
    if peak == -math.inf:
        raise SamplingError(ALL_BANNED)
    if not math.isfinite(peak):
        raise SamplingError(NOT_FINITE)

    # With the peak at 0, no positive temperature overflows.
    tempered = processed = edited.double() - peak
    if params.temperature == 0:
        token = int(edited.argmax())
    else:
        tempered = tempered / params.temperature
        processed = tempered.masked_fill(~kept_tokens(edited, tempered, params), -math.inf)
        noise = gumbel_noise(row.seed, row.position, len(logits), logits.device)
        token = int((processed + noise).argmax())
    draw = Draw(token if row.forced is None else row.forced)

    if params.return_kept_sets:
        kept = (kept_tokens(edited, tempered, params) & (edited > -math.inf)).nonzero()[:, 0]
        draw.kept_set = as_kept_set(kept.tolist(), len(logits)) if row.cuts_tokens else ()
    if params.logprobs is None:
        return draw
    scores = {"raw": logits, "tempered": tempered, "processed": processed}[params.logprobs_mode]
    logprobs = scores.double().log_softmax(0)
    draw.logprob = float(logprobs[draw.token_id])
    draw.top_logprobs = top_logprobs(logprobs, params.logprobs) if params.logprobs else None
    return draw


def kept_tokens(
    logits: torch.Tensor, tempered: torch.Tensor, params: SamplingParams
) -> torch.Tensor:
    """Each filter sets a floor under the logits, so ties with the last token kept are kept."""
    kept = torch.ones_like(logits, dtype=torch.bool)
    if params.top_k and params.top_k < len(logits):
        kept &= logits >= logits.topk(params.top_k).values[-1]
    if params.top_p < 1:
        order = logits.argsort(descending=True)
        mass = (tempered.exp() * kept)[order].cumsum(0)
        last = order[(mass < params.top_p * mass[-1]).sum()]
        kept &= logits >= logits[last]
    if params.min_p:
        kept &= tempered >= math.log(params.min_p)
    return kept
