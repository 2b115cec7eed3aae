"""The batched sampler. Its results stay on the logits' device, and only kept sets wait for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.contract.completion import ranked
from endstop.contract.errors import ALL_BANNED, NOT_FINITE, SamplingError
from endstop.contract.params import FILTERS
from endstop.contract.replay import as_kept_set
from endstop.kernels import layout as at
from endstop.sampling.edits import edit_logits, has_edits
from endstop.sampling.noise import noise_key
from endstop.sampling.row import Draw, Row
from endstop.sampling.transfer import to_device

# (logits, edited rows, settings, results), as in kernels/layout.py.
SampleKernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]

MODE_CODES = {"raw": at.RAW, "tempered": at.TEMPERED, "processed": at.PROCESSED}
FAILURES = {at.NOT_FINITE: NOT_FINITE, at.ALL_BANNED: ALL_BANNED}


@dataclass
class Draws:
    """A batch's sampled tokens and logprobs, still on the device."""

    rows: Sequence[Row]
    results: torch.Tensor  # [rows, 6], as in kernels/layout.py
    tops: dict[int, tuple[torch.Tensor, torch.Tensor]]  # by row: ids and logprobs
    kept_sets: dict[int, torch.Tensor | tuple[()] | None]  # by row

    @property
    def token_ids(self) -> torch.Tensor:
        """Negative for a row that has no token."""
        return self.results[:, at.TOKEN].long()

    def to_host(self) -> list[Draw | SamplingError]:
        draws: list[Draw | SamplingError] = []
        columns = self.results[:, : at.LOGPROB + 1].tolist()
        for number, (row, (token, logprob)) in enumerate(zip(self.rows, columns, strict=True)):
            if token < 0:
                draws.append(SamplingError(FAILURES[int(token)]))
                continue
            draw = Draw(int(token), None if row.params.logprobs is None else logprob)
            if number in self.tops:
                draw.top_logprobs = ranked(*(each.tolist() for each in self.tops[number]))
            kept = self.kept_sets.get(number)
            draw.kept_set = kept.tolist() if isinstance(kept, torch.Tensor) else kept
            draws.append(draw)
        return draws


def sample_batch(logits: torch.Tensor, rows: Sequence[Row], kernel: SampleKernel) -> Draws:
    """logits: [rows, vocabulary]. They are left as they are."""
    logits, size = logits.float().contiguous(), logits.shape[1]
    edited_rows = [number for number, row in enumerate(rows) if has_edits(row)]
    with_edits = {number: place for place, number in enumerate(edited_rows)}
    edited = logits.new_empty(len(with_edits), size)
    shared: dict[int, Any] = {}
    for number, place in with_edits.items():
        edit_logits(edited[place].copy_(logits[number]), rows[number], shared)
    table = [x for n, row in enumerate(rows) for x in _settings(row, size, with_edits.get(n, -1))]
    settings = np.array(table, np.float64).reshape(len(rows), at.EDITED_ROW + 1)

    def run(settings: NDArray[np.float64]) -> torch.Tensor:
        results = logits.new_zeros(len(rows), at.FLOOR + 1, dtype=torch.float64)
        if rows:
            kernel(logits, edited, to_device(settings, logits.device), results)
        return results

    def logits_in(mode: str, number: int) -> torch.Tensor:
        is_raw = mode == "raw" or number not in with_edits
        return logits[number] if is_raw else edited[with_edits[number]]

    draws = Draws(rows, run(settings), {}, {})
    for number, row in enumerate(rows):
        if row.params.logprobs or row.forced is not None:
            source, result = logits_in(row.params.logprobs_mode, number), draws.results[number]
            if row.params.logprobs:
                token_ids = _likeliest_ids(source, min(row.params.logprobs, size))
                draws.tops[number] = token_ids, _logprobs(source[token_ids], result)
            if row.forced is not None:
                result[at.LOGPROB] = _logprobs(source[row.forced], result)
                result[at.TOKEN].masked_fill_(result[at.TOKEN] >= 0, row.forced)

    draws.kept_sets = {n: () for n, row in enumerate(rows) if row.params.return_kept_sets}
    cut = [n for n in draws.kept_sets if rows[n].cuts_tokens]
    # A kernel finds the filters' floor only for a processed logprob.
    floors = draws.results[:, at.FLOOR]
    if (settings[cut, at.MODE] != at.PROCESSED).any():
        settings[cut, at.MODE] = at.PROCESSED
        floors = run(settings)[:, at.FLOOR]
    for number in cut:
        values = logits_in("processed", number)
        kept = (values >= floors[number]) & (values > -math.inf)
        draws.kept_sets[number] = as_kept_set(kept.nonzero()[:, 0], size)
    return draws


def _logprobs(values: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    logprobs = (values.double() - result[at.PEAK]) / result[at.SCALE] - result[at.LOG_TOTAL]
    return logprobs.masked_fill(values < result[at.FLOOR], -math.inf)


def _likeliest_ids(logits: torch.Tensor, count: int) -> torch.Tensor:
    """In no order. `topk` alone picks any of the tokens that tie for the last place."""
    last, size = logits.topk(count).values[-1], len(logits)
    ranks = torch.arange(size, dtype=torch.int32, device=logits.device)
    ranks.masked_fill_(logits > last, -1).masked_fill_(logits < last, size)
    return ranks.topk(count, largest=False, sorted=False).indices


def _settings(row: Row, size: int, edited_row: int) -> tuple[float, ...]:
    params = row.params
    filters = {name: getattr(params, name) for name in FILTERS}
    filters["top_k"] = params.top_k if params.top_k and params.top_k < size else 0
    key = noise_key(row.seed, row.position) if params.temperature else (0, 0)
    mode = at.NO_LOGPROB if params.logprobs is None else MODE_CODES[params.logprobs_mode]
    return params.temperature, *filters.values(), *key, mode, edited_row
