"""Beam search. Each beam is an ordinary sequence; this only chooses which ones go on."""

import math
from dataclasses import dataclass, field

import torch

from endstop.contract.completion import TopLogprobs
from endstop.contract.errors import NOT_FINITE, SamplingError
from endstop.contract.sample import Chunk, Sample
from endstop.engine.sequence import Sequence
from endstop.kernels import layout as at
from endstop.sampling.batch import SampleKernel, logprobs_of, sample_batch
from endstop.sampling.edits import edit_logits
from endstop.sampling.row import Row, raw_scoring

# Candidates beyond the width, for those that a stop string ends.
_SPARE_CANDIDATES = 32


@dataclass(frozen=True)
class Path:
    """A beam's history. Paths share their beginnings, so forking copies nothing."""

    before: "Path | None" = None
    token: int = -1
    logprob: float = 0.0  # in the request's mode
    top_logprobs: TopLogprobs = field(default_factory=dict)
    score: float = 0.0  # the sum of the raw logprobs
    length: int = 0


@dataclass(frozen=True)
class Candidate:
    """A beam with one more token, which competes for a place in the next step."""

    parent: Sequence
    path: Path
    reason: int  # as in kernels/layout.py
    stop_state: int


def raw_logprobs(logits: torch.Tensor, kernel: SampleKernel) -> torch.Tensor:
    """Of one row, in float64: the bits that the sampler would give each token."""
    results = sample_batch(logits[None], [Row(raw_scoring())], kernel).results
    return logprobs_of(logits[None], results)[0].masked_fill_(results[0, at.TOKEN] < 0, math.nan)


def best_next(
    logits: torch.Tensor, row: Row, sample: Sample, kernel: SampleKernel
) -> tuple[torch.Tensor, torch.Tensor]:
    """A beam's likeliest allowed tokens, and for each [its raw logprob, the one to report]."""
    params, raw = sample.params, raw_logprobs(logits, kernel)
    allowed = raw.clone()
    edit_logits(allowed, row)
    spare = len(sample.ending_ids) + (_SPARE_CANDIDATES if params.stop else 0)
    count = max(params.beam_width + spare, params.logprobs or 0)
    scores, token_ids = allowed.topk(min(count, len(raw)))
    reported = scores if params.logprobs_mode == "raw" else scores - allowed.logsumexp(0)
    return token_ids, torch.stack([scores, reported], dim=1)


class BeamSearch:
    """One request's beams, and its best finished sequences."""

    def __init__(self, root: Sequence) -> None:
        self.sample = root.sample
        self.readers: list[Sequence] = []  # one for each of the `n` results that is awaited
        self.beams = {root: Path()}
        self._root = root
        self._offers: dict[Sequence, list[Candidate]] = {}
        self._finished: list[Path] = []

    @property
    def has_all_offers(self) -> bool:
        return len(self._offers) == len(self.beams)

    def offer(
        self,
        beam: Sequence,
        token_ids: list[int],
        logprobs: list[list[float]],
        judgements: list[list[int]],
        raw_top: TopLogprobs | None,
    ) -> None:
        """Take one beam's result from `best_next`, with the finish reason of each token."""
        if any(math.isnan(score) for score, _ in logprobs):
            raise SamplingError(NOT_FINITE)
        path = self.beams[beam]
        offered = zip(token_ids, logprobs, judgements, strict=True)
        options = [each for each in offered if each[1][0] > -math.inf]
        likeliest = options[: self.sample.params.logprobs]
        top = raw_top or {token: reported for token, (_, reported), _ in likeliest}
        self._offers[beam] = []
        for token, (raw, reported), judged in options:
            longer = Path(path, token, reported, top, path.score + raw, path.length + 1)
            self._offers[beam] += [Candidate(beam, longer, judged[at.REASON], judged[at.NEW_STATE])]

    def advance(self) -> list[tuple[Sequence, Sequence]]:
        """Choose the next beams, and return each with its parent. None are left at the end."""
        params = self.sample.params
        offered = [each for beam in self.beams for each in self._offers[beam]]
        ranked = sorted(offered, key=lambda each: -each.path.score)
        # As in transformers, an ending counts only among the best `beam_width` candidates.
        self._finished += [c.path for c in ranked[: params.beam_width] if c.reason != at.GOES_ON]
        self._finished.sort(key=lambda path: -self._rank(path.score, path.length))
        del self._finished[params.n :]
        going_on = [each for each in ranked if each.reason == at.GOES_ON][: params.beam_width]
        self.beams, self._offers, family = {}, {}, []
        for each in going_on if going_on and self._could_win(going_on[0].path) else ():
            child = each.parent.fork()
            child.append(each.path.token)
            child.stop_state = each.stop_state
            self.beams[child] = each.path
            family.append((each.parent, child))
        return family

    def result(self, rank: int) -> Chunk | SamplingError:
        if rank >= len(self._finished):
            return SamplingError(f"Beam search found only {len(self._finished)} sequences.")
        steps, path = [], self._finished[rank]
        while path.before:
            steps.append(path)
            path = path.before
        steps.reverse()
        columns = [step.token for step in steps], [step.logprob for step in steps]
        prompt = list(self._root.prompt_logprobs), list(self._root.prompt_top_logprobs)
        return Chunk(*columns, [dict(step.top_logprobs) for step in steps], *prompt, finished=True)

    def _rank(self, score: float, length: int) -> float:
        """Orders as score / length ** length_penalty does, and cannot overflow."""
        return self.sample.params.length_penalty * math.log(length) - math.log(max(-score, 1e-300))

    def _could_win(self, best: Path) -> bool:
        """Whether the best beam could still enter the results, if it cost nothing from here on."""
        params = self.sample.params
        if len(self._finished) < params.n:
            return True
        best_length = self.sample.max_tokens if params.length_penalty > 0 else best.length
        worst = self._finished[-1]
        return self._rank(best.score, best_length) > self._rank(worst.score, worst.length)
