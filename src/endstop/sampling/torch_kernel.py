"""The sampling kernel's job in plain torch, for a device that lacks Numba or Triton."""

import math

import torch

from endstop.kernels import layout as at
from endstop.sampling.noise import batch_noise

_SHORTLIST = 256  # most rows' top-p ends among this many tokens, so they need no full sort
_CPU_BLOCK = 1 << 18  # logits at a time, so that the many passes stay in the cache


def sample_rows(
    logits: torch.Tensor, edited: torch.Tensor, settings: torch.Tensor, results: torch.Tensor
) -> None:
    count = max(1, _CPU_BLOCK // logits.shape[1]) if logits.is_cpu else len(logits)
    for raw, own, result in zip(
        *(each.split(count) for each in (logits, settings, results)), strict=True
    ):
        source, values = own[:, at.EDITED_ROW].long(), raw
        if len(edited):
            values = torch.where(source[:, None] >= 0, edited[source], raw)
        result.copy_(_sample(values, raw, own))


def _sample(values: torch.Tensor, raw: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """values, raw: [rows, vocabulary]. Everything that has one entry a row is [rows, 1]."""
    column = settings.split(1, dim=1)
    temperature, mode = column[at.TEMPERATURE], column[at.MODE]
    peak, scale = values.amax(1, keepdim=True), torch.where(temperature > 0, temperature, 1.0)
    failure = torch.where(peak == -math.inf, at.ALL_BANNED, at.NOT_FINITE)
    has_token, floor = peak.isfinite(), torch.full_like(peak, -math.inf)
    scores = _tempered(values, peak, scale)
    if temperature.any():
        floor = _floor(values, scores, peak, scale, column)
        keys = column[at.KEY_LOW], column[at.KEY_HIGH]
        scores.addcmul_(batch_noise(*keys, values.shape[1]), (temperature > 0).float())
        scores.masked_fill_(values < floor, -math.inf)
    token = scores.argmax(1, keepdim=True)

    logprob = log_total = torch.zeros_like(scale)
    floor = floor.where(mode == at.PROCESSED, -math.inf)
    if (mode != at.NO_LOGPROB).any():
        if values is not raw:
            values = torch.where(mode == at.RAW, raw, values)
            peak = values.amax(1, keepdim=True)
        scale = scale.where(mode != at.RAW, 1.0)
        weights = _tempered(values, peak, scale).exp_().masked_fill_(values < floor, 0)
        log_total = weights.sum(1, keepdim=True).double().log()
        logprob = (values.gather(1, token).double() - peak) / scale - log_total
    found = token.where(has_token, failure), logprob, peak, scale, log_total, floor
    return torch.cat([each.double() for each in found], 1)


def _tempered(values: torch.Tensor, peak: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The rate stays finite and above 0, so that no product is 0 times infinity."""
    return (values - peak).mul_((1 / scale).clamp(1e-30, 1e38).float())


def _floor(
    values: torch.Tensor,
    tempered: torch.Tensor,
    peak: torch.Tensor,
    scale: torch.Tensor,
    column: tuple[torch.Tensor, ...],
) -> torch.Tensor:
    """The lowest logit that the filters keep."""
    top_k, top_p, size = column[at.TOP_K].long(), column[at.TOP_P], values.shape[1]
    drop = scale * column[at.MIN_P].log()
    by_min_p = (peak + drop).float()
    by_min_p = torch.where(by_min_p.double() - peak < drop, by_min_p.nextafter(peak), by_min_p)
    if not (top_k.any() or (top_p < 1).any()):
        return by_min_p

    best = values.topk(min(size, max(_SHORTLIST, int(top_k.max())))).values
    floor = best.gather(1, (top_k - 1).clamp(min=0)).where(top_k > 0, -math.inf)
    if (top_p < 1).any():
        total = tempered.exp().masked_fill_(values < floor, 0).sum(1, keepdim=True)
        wanted = (top_p * total).where(top_p < 1, 0)
        by_top_p, falls_short = _where_mass_reaches(best, peak, scale, wanted)
        if len(flat := falls_short[:, 0].nonzero()[:, 0]):
            whole = values[flat].sort(descending=True).values
            by_top_p[flat], _ = _where_mass_reaches(whole, peak[flat], scale[flat], wanted[flat])
        floor = floor.maximum(by_top_p.where(top_p < 1, -math.inf))
    return floor.maximum(by_min_p)


def _where_mass_reaches(
    best: torch.Tensor, peak: torch.Tensor, scale: torch.Tensor, wanted: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """That logit of `best`, which is sorted, and whether all of them fall short."""
    mass = _tempered(best, peak, scale).exp_().cumsum(1, dtype=torch.float64)
    place = (mass < wanted).sum(1, keepdim=True)
    return best.gather(1, place.clamp(max=best.shape[1] - 1)), place == best.shape[1]
