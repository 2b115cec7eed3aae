"""The sampling kernel's job in plain torch, for a device whose own kernel fails its check."""

import math

import torch

from endstop.contract.params import FILTERS, SamplingParams
from endstop.kernels import layout as at
from endstop.sampling.noise import keyed_noise
from endstop.sampling.reference import kept_tokens


def sample_rows(
    logits: torch.Tensor, edited: torch.Tensor, settings: torch.Tensor, results: torch.Tensor
) -> None:
    for raw, result, row in zip(logits, results, settings.tolist(), strict=True):
        values = raw if row[at.EDITED_ROW] < 0 else edited[int(row[at.EDITED_ROW])]
        peak, floor, scale = float(values.max()), -math.inf, row[at.TEMPERATURE] or 1.0
        if not math.isfinite(peak):
            result[at.TOKEN] = at.ALL_BANNED if peak < 0 else at.NOT_FINITE
            continue
        scores = (values.double() - peak) / scale
        if row[at.TEMPERATURE]:
            filters = SamplingParams(**dict(zip(FILTERS, row[at.TOP_K :], strict=False)))
            floor = float(values[kept_tokens(values, scores, filters)].min())
            key = int(row[at.KEY_LOW]), int(row[at.KEY_HIGH])
            scores += keyed_noise(key, len(values), values.device)
        token = int(scores.masked_fill(values < floor, -math.inf).argmax())
        if row[at.MODE] == at.RAW:
            values, peak, scale = raw, float(raw.max()), 1.0
        floor = floor if row[at.MODE] == at.PROCESSED else -math.inf
        scores = (values.double() - peak) / scale
        log_total = float(scores[values >= floor].logsumexp(0))
        logprob = float(scores[token]) - log_total
        result.copy_(result.new_tensor([token, logprob, peak, scale, log_total, floor]))
