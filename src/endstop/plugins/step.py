"""One step of an engine: all of Endstop's rows of the batch are sampled in one call."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from endstop.backends.outside import plugin_wire as wire
from endstop.contract.params import SamplingParams
from endstop.kernels import layout as at
from endstop.plugins.request import PluginRequest, ReadIds
from endstop.sampling.batch import Draws, sample_batch
from endstop.sampling.devices import kernels_for
from endstop.sampling.row import Row
from endstop.sampling.transfer import index_tensor, to_device

_log = logging.getLogger("endstop")


class Place(NamedTuple):
    """One of Endstop's requests in an engine's batch."""

    number: int  # of its row
    request: PluginRequest | None  # `None` if its order could not be read
    length: int  # of its prompt and output, as far as this step has run them
    read_ids: ReadIds


@dataclass
class Step:
    """The results for some rows of a batch, on the device."""

    numbers: list[int]
    records: torch.Tensor  # [rows, the longest record], int32
    lengths: list[int]

    def replace_tokens(self, token_ids: torch.Tensor) -> None:
        """token_ids: [batch]. A failed row keeps the engine's token, which its grammar allows."""
        numbers = index_tensor(self.numbers, token_ids.device)
        ours = self.records[:, wire.TOKEN].to(token_ids.dtype)
        token_ids[numbers] = ours.where(ours >= 0, token_ids[numbers])


def sample_step(logits: torch.Tensor, masked: torch.Tensor | None, places: Sequence[Place]) -> Step:
    """logits: the model's own, [batch, vocabulary]. `masked` is a copy under the grammars."""
    step = Step([place.number for place in places], *_failed(len(places), logits.device))
    try:
        # A prompt that is prefilled in chunks has rows before its end, which the engine drops.
        due = [n for n, p in enumerate(places) if p.request and p.length >= p.request.prompt_length]
        if due:
            records, lengths = _records(_draw(logits, masked, [places[n] for n in due]))
            step.records = pad_columns(step.records, records.shape[1])
            step.records[index_tensor(due, logits.device)] = records
            for number, length in zip(due, lengths, strict=True):
                step.lengths[number] = length
    except Exception:  # such as running out of memory; other clients' requests go on
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise  # or this rank would go on with other tokens than the rest
        _log.exception("Endstop's plug-in failed to sample a batch")
    return step


def warm_up(vocab_size: int, device: torch.device) -> None:
    """Compile the kernels before any request has to wait for that."""
    logits = torch.zeros(1, vocab_size, device=device)
    sample_batch(logits, [Row(SamplingParams())], kernels_for(logits.device).sample)


def pad_columns(rows: torch.Tensor, width: int) -> torch.Tensor:
    return torch.nn.functional.pad(rows, (0, max(0, width - rows.shape[1])))


def _failed(count: int, device: torch.device) -> tuple[torch.Tensor, list[int]]:
    header = np.zeros((count, wire.HEADER_WIDTH), np.int32)
    header[:, wire.MARK], header[:, wire.TOKEN] = wire.RECORD_MARK, wire.PLUGIN_FAILED
    return to_device(header, device), [wire.HEADER_WIDTH] * count


def _draw(logits: torch.Tensor, masked: torch.Tensor | None, places: list[Place]) -> Draws:
    rows = [
        request.row(length, read_ids, None if masked is None else masked[number])
        for number, request, length, read_ids in places
        if request
    ]
    if len(places) < len(logits):
        logits = logits[index_tensor([p.number for p in places], logits.device)]
    return sample_batch(logits, rows, kernels_for(logits.device).sample)


def _records(draws: Draws) -> tuple[torch.Tensor, list[int]]:
    header = np.zeros((len(draws.rows), wire.HEADER_WIDTH), np.int32)
    header[:, wire.MARK] = wire.RECORD_MARK
    tails: dict[int, list[torch.Tensor]] = {}
    for numbers, token_ids, logprobs in draws.tops:
        header[numbers, wire.TOP_COUNT] = token_ids.shape[1]
        for number, *tail in zip(numbers, token_ids.int(), _bits(logprobs), strict=True):
            tails[number] = tail
    for number, kept in draws.kept_sets.items():
        header[number, wire.KEPT_COUNT] = -1 if kept is None else len(kept)
        if isinstance(kept, torch.Tensor):
            tails.setdefault(number, []).append(kept.int())
    lengths = wire.HEADER_WIDTH + 2 * header[:, wire.TOP_COUNT] + header[:, wire.KEPT_COUNT].clip(0)
    records = pad_columns(to_device(header, draws.results.device), int(lengths.max()))
    records[:, wire.TOKEN] = draws.token_ids
    records[:, wire.LOGPROB] = _bits(draws.results[:, at.LOGPROB])
    for number, parts in tails.items():
        records[number, wire.HEADER_WIDTH : lengths[number]] = torch.cat(parts)
    return records, lengths.tolist()


def _bits(logprobs: torch.Tensor) -> torch.Tensor:
    return logprobs.float().view(torch.int32)
