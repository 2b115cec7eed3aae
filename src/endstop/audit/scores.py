"""Rescoring: all that the tests need to know of each sampled token, from two forward passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor

from endstop.audit import replay
from endstop.audit.compact_logits import CompactLogits
from endstop.audit.forward import for_scoring, logits_of
from endstop.audit.rollouts import Rollout
from endstop.audit.spellings import MOST_SPELLINGS, Spellings
from endstop.audit.survey import Progress
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import NOT_FINITE, CheckpointError
from endstop.contract.sample import Sample
from endstop.sampling.edits import edit_logits, has_edits
from endstop.sampling.row import Row

# The tokens that are scored at each position. Other spellings of its text follow these.
SAMPLED, PREVIOUS, NEXT, DRAWN, FIRST_SPELLING = range(5)
_TOKENS_A_BATCH = 2048
_LOGITS_A_STEP = 1 << 22  # few enough to stay in a CPU's cache
_TOKENS_FOR_NOISE = 16
_LEAST_NOISE = 2e-4


@dataclass(frozen=True)
class Scores:
    """One entry for each rescored token."""

    rollout: Tensor  # its index in the rescored rollouts
    position: Tensor  # in that one's `token_ids`
    token_ids: Tensor  # [entries, tokens]: SAMPLED and the others
    recorded: Tensor  # [entries, 3]: the logprobs at position - 1, position and position + 1
    exact: CompactLogits  # computed in float32
    rounded: CompactLogits  # in bfloat16: what a sound engine may have seen
    noise: Tensor  # the standard deviation of bfloat16's error in one logit
    eos_chance: Tensor  # the probability of an EOS id, at the claimed temperature
    gumbel: Tensor  # the sampled token's noise under the rollout's seed, or NaN
    rivals: Tensor  # [entries, 2, RIVALS]

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, entries: Tensor) -> Self:
        return type(self)(*(getattr(self, each.name)[entries] for each in fields(self)))

    def of_rollouts(self, indexes: Sequence[int]) -> Tensor:
        return torch.isin(self.rollout, torch.tensor(list(indexes), dtype=torch.long))

    def rollouts(self) -> list[int]:
        return list(self.rollout.unique().tolist())

    def sums(self, values: Tensor) -> dict[int, float]:
        """By rollout."""
        totals = torch.bincount(self.rollout, values.double()).tolist()
        return {index: totals[index] for index in self.rollouts()}


def rescore(
    model: Any,
    checkpoint: Checkpoint,
    rollouts: Sequence[Rollout],
    positions: Sequence[list[int]],
    progress: Progress,
) -> Scores:
    """Score the given `positions` of each rollout's output."""
    scorer, parts = _Scorer(checkpoint, rollouts), []
    sequences = [
        each.prompt_token_ids + each.token_ids[: max(own, default=0)]
        for each, own in zip(rollouts, positions, strict=True)
    ]
    done, total = 0, sum(map(len, positions))
    progress("Rescoring tokens", done, total)
    with for_scoring(model):
        for batch in _batches(sequences, [index for index, own in enumerate(positions) if own]):
            inputs = [sequences[index] for index in batch]
            wanted = [
                [len(rollouts[index].prompt_token_ids) - 1 + at for at in positions[index]]
                for index in batch
            ]
            places = ((index, at) for index in batch for at in positions[index])
            passes = (logits_of(model, inputs, wanted, t) for t in (torch.float32, torch.bfloat16))
            for exact, rounded in zip(*passes, strict=True):
                size = max(1, _LOGITS_A_STEP // exact.shape[1])
                for pair in zip(exact.split(size), rounded.split(size), strict=True):
                    parts.append(scorer.score(list(islice(places, len(pair[0]))), *pair))
                    progress("Rescoring tokens", done := done + len(pair[0]), total)
    columns: dict[str, Any] = {}
    for name in (each.name for each in fields(Scores)):
        join: Any = CompactLogits.joined if name in ("exact", "rounded") else torch.cat
        columns[name] = join([getattr(part, name) for part in parts])
    # One position's few logits give only a rough measure, so none is taken as below the usual.
    columns["noise"] = columns["noise"].clamp(min=max(columns["noise"].median(), _LEAST_NOISE))
    return Scores(**columns)


def _batches(sequences: list[list[int]], indexes: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    for index in sorted(indexes, key=lambda each: len(sequences[each])):
        if batch and (len(batch) + 1) * len(sequences[index]) > _TOKENS_A_BATCH:
            yield batch
            batch = []
        batch.append(index)
    yield batch


class _Scorer:
    def __init__(self, checkpoint: Checkpoint, rollouts: Sequence[Rollout]) -> None:
        self._rollouts, self._spellings = rollouts, Spellings(checkpoint)
        self._eos_ids = sorted(checkpoint.eos_token_ids)
        self._generator = torch.Generator().manual_seed(0)
        self._samples = [
            Sample(
                prompt_token_ids=each.prompt_token_ids,
                params=each.params,
                stop_set=checkpoint.stop_set(each.params),
                ending_ids=checkpoint.ending_ids(each.params),
                bad_word_ids=checkpoint.bad_word_ids(each.params.bad_words),
            )
            for each in rollouts
        ]

    def score(self, places: list[tuple[int, int]], exact: Tensor, rounded: Tensor) -> Scores:
        """`places` has the rollout and the position of each row of logits."""
        if not math.isfinite(exact.amax(1).sum() + rounded.amax(1).sum()):
            raise CheckpointError(NOT_FINITE)
        edited, edited_rounded = exact.clone(), rounded.clone()
        token_ids, recorded = [], []
        gumbel = torch.full((len(places),), math.nan)
        rivals = torch.zeros(len(places), 2, replay.RIVALS)
        for entry, (index, at) in enumerate(places):
            rollout, sample = self._rollouts[index], self._samples[index]
            ids, logprobs = rollout.token_ids, rollout.logprobs or []
            output = ids[:at]
            row = Row(rollout.params, 0, at, sample.prompt_token_ids, output)
            row.banned = [each for each in sample.banned_after(output) if each < exact.shape[1]]
            if has_edits(row):
                edit_logits(edited[entry], row)
                edit_logits(edited_rounded[entry], row)
            if rollout.seed is not None and rollout.params.temperature:
                found = replay.noise_and_rivals(edited[entry], ids[at], rollout.seed, at)
                gumbel[entry], rivals[entry] = found
            neighbours = [ids[max(at - 1, 0)], ids[min(at + 1, len(ids) - 1)]]
            spellings = self._spellings.other_first_tokens(ids, at) + [ids[at]] * MOST_SPELLINGS
            token_ids.append([ids[at], *neighbours, 0, *spellings[:MOST_SPELLINGS]])
            recorded.append(
                [
                    logprobs[i]
                    if 0 <= i < len(logprobs) and i not in rollout.inserted
                    else math.nan
                    for i in (at - 1, at, at + 1)
                ]
            )
        tokens = torch.tensor(token_ids, device=exact.device)
        temperatures = [self._rollouts[index].params.temperature or 1.0 for index, _ in places]
        chances = (edited / edited.new_tensor(temperatures)[:, None]).softmax(1)
        tokens[:, DRAWN] = self._draw(chances)
        likeliest = exact.topk(min(_TOKENS_FOR_NOISE, exact.shape[1])).indices
        errors = rounded.gather(1, likeliest) - exact.gather(1, likeliest)
        rollout_indexes, positions = torch.tensor(places).T
        return Scores(
            rollout=rollout_indexes,
            position=positions,
            token_ids=tokens.cpu(),
            recorded=torch.tensor(recorded, dtype=torch.float32),
            exact=CompactLogits.of(exact, edited, tokens),
            rounded=CompactLogits.of(rounded, edited_rounded, tokens),
            noise=errors.nan_to_num(0, 0, 0).std(1).cpu(),
            eos_chance=chances[:, self._eos_ids].sum(1).cpu(),
            gumbel=gumbel,
            rivals=rivals,
        )

    def _draw(self, chances: Tensor) -> Tensor:
        """A token that might have come instead, by inverse transform sampling."""
        running = chances.cumsum(1)
        uniform = torch.rand(len(chances), 1, generator=self._generator).to(chances.device)
        drawn = torch.searchsorted(running, uniform * running[:, -1:])[:, 0]
        return drawn.clamp(max=chances.shape[1] - 1)
