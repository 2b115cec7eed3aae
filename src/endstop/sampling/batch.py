"""The batched sampler. Its results stay on the logits' device, and only kept sets wait for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.contract.completion import ranked
from endstop.contract.errors import ALL_BANNED, NOT_FINITE, SamplingError
from endstop.contract.params import FILTERS, SamplingParams
from endstop.contract.replay import as_kept_set
from endstop.kernels import layout as at
from endstop.sampling.edits import edit_logits, has_edits
from endstop.sampling.noise import noise_key
from endstop.sampling.row import Draw, Row
from endstop.sampling.transfer import take_rows, to_device

# (logits, edited rows, settings, results), as in kernels/layout.py.
SampleKernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]

MODE_CODES = {"raw": at.RAW, "tempered": at.TEMPERED, "processed": at.PROCESSED}
FAILURES = {at.NOT_FINITE: NOT_FINITE, at.ALL_BANNED: ALL_BANNED}
_RANKED_AT_ONCE = 1 << 24  # logits, which bounds the memory that top logprobs take


@dataclass
class Draws:
    """A batch's sampled tokens and logprobs, still on the device."""

    rows: Sequence[Row]
    results: torch.Tensor  # [rows, 6], as in kernels/layout.py
    tops: list[tuple[list[int], torch.Tensor, torch.Tensor]]  # row numbers, their ids and logprobs
    kept_sets: dict[int, torch.Tensor | tuple[()] | None]  # by row

    @property
    def token_ids(self) -> torch.Tensor:
        """Negative for a row that has no token."""
        return self.results[:, at.TOKEN].long()

    def to_host(self) -> list[Draw | SamplingError]:
        draws: list[Draw | SamplingError] = []
        columns = self.results[:, : at.LOGPROB + 1].tolist()
        tops = {
            number: ranked(*pair)
            for numbers, token_ids, logprobs in self.tops
            for number, *pair in zip(numbers, token_ids.tolist(), logprobs.tolist(), strict=True)
        }
        for number, (row, (token, logprob)) in enumerate(zip(self.rows, columns, strict=True)):
            if token < 0:
                draws.append(SamplingError(FAILURES[int(token)]))
                continue
            draw = Draw(int(token), None if row.params.logprobs is None else logprob)
            draw.top_logprobs = tops.get(number)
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
    settings = _settings(rows, size, with_edits)

    def run(settings: NDArray[np.float64]) -> torch.Tensor:
        results = logits.new_zeros(len(rows), at.FLOOR + 1, dtype=torch.float64)
        if rows:
            kernel(logits, edited, to_device(settings, logits.device), results)
        return results

    draws = Draws(rows, run(settings), [], {})
    # Row numbers to their places in `logits` or `edited`, by that and by how many tops they want.
    groups: dict[tuple[bool, int], dict[int, int]] = defaultdict(dict)
    for number, row in enumerate(rows):
        if row.params.logprobs or row.forced is not None:
            is_raw = row.params.logprobs_mode == "raw" or number not in with_edits
            place = number if is_raw else with_edits[number]
            groups[is_raw, min(row.params.logprobs or 0, size)][number] = place
    for (is_raw, count), places in groups.items():
        _score_forced(draws, logits if is_raw else edited, places)
        if count:
            _add_tops(draws, logits if is_raw else edited, places, count)

    draws.kept_sets = {n: () for n, row in enumerate(rows) if row.params.return_kept_sets}
    cut = [n for n in draws.kept_sets if rows[n].cuts_tokens]
    if not cut:
        return draws
    # A kernel finds the filters' floor only for a processed logprob.
    floors = draws.results[:, at.FLOOR]
    if (settings[cut, at.MODE] != at.PROCESSED).any():
        settings[cut, at.MODE] = at.PROCESSED
        floors = run(settings)[:, at.FLOOR]
    for number in cut:
        values = edited[with_edits[number]] if number in with_edits else logits[number]
        kept = (values >= floors[number]) & (values > -math.inf)
        draws.kept_sets[number] = as_kept_set(kept.nonzero()[:, 0], size)
    return draws


def _score_forced(draws: Draws, source: torch.Tensor, places: dict[int, int]) -> None:
    forced = [(n, place, draws.rows[n].forced) for n, place in places.items()]
    if table := [each for each in forced if each[2] is not None]:
        numbers, own, token_ids = to_device(np.array(table, np.int64), source.device).unbind(1)
        results = draws.results[numbers]
        results[:, at.LOGPROB] = logprobs_of(source[own, token_ids][:, None], results)[:, 0]
        results[:, at.TOKEN] = results[:, at.TOKEN].where(results[:, at.TOKEN] < 0, token_ids)
        draws.results[numbers] = results


def _add_tops(draws: Draws, source: torch.Tensor, places: dict[int, int], count: int) -> None:
    numbers, at_once = list(places), max(1, _RANKED_AT_ONCE // source.shape[1])
    for start in range(0, len(numbers), at_once):
        part = numbers[start : start + at_once]
        values = take_rows(source, [places[number] for number in part])
        token_ids = _likeliest_ids(values, count)
        logprobs = logprobs_of(values.gather(1, token_ids), take_rows(draws.results, part))
        draws.tops.append((part, token_ids, logprobs))


def logprobs_of(logits: torch.Tensor, results: torch.Tensor) -> torch.Tensor:
    """Of some of each row's logits, [rows, any], with the same arithmetic as the kernels'."""
    column = results.split(1, dim=1)
    logprobs: torch.Tensor = (logits.double() - column[at.PEAK]) / column[at.SCALE] - column[
        at.LOG_TOTAL
    ]
    return logprobs.masked_fill(logits < column[at.FLOOR], -math.inf)


def _likeliest_ids(logits: torch.Tensor, count: int) -> torch.Tensor:
    """In no order. `topk` alone picks any of the tokens that tie for the last place."""
    last, size = logits.topk(count).values[:, -1:], logits.shape[1]
    token_ids = torch.arange(size, dtype=torch.int32, device=logits.device)
    ranks = token_ids.where(logits == last, size).masked_fill_(logits > last, -1)
    return ranks.topk(count, largest=False, sorted=False).indices


def _settings(rows: Sequence[Row], size: int, with_edits: dict[int, int]) -> NDArray[np.float64]:
    """The kernel's table. Rows often share their `params`, which are then read once."""
    distinct = {id(row.params): row.params for row in rows}
    read = {key: _read_params(params, size) for key, params in distinct.items()}
    table: list[float] = []
    for number, row in enumerate(rows):
        shaping, mode = read[id(row.params)]
        key = noise_key(row.seed, row.position) if shaping[at.TEMPERATURE] else (0, 0)
        table += (*shaping, *key, mode, with_edits.get(number, -1))
    return np.array(table, np.float64).reshape(len(rows), at.EDITED_ROW + 1)


def _read_params(params: SamplingParams, size: int) -> tuple[tuple[float, ...], int]:
    filters = {name: getattr(params, name) for name in FILTERS}
    filters["top_k"] = params.top_k if params.top_k and params.top_k < size else 0
    mode = at.NO_LOGPROB if params.logprobs is None else MODE_CODES[params.logprobs_mode]
    return (params.temperature, *filters.values()), mode
