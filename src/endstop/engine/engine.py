"""`Engine`: one step is schedule, run, sample, finish.

Between the model's forward pass and the step's last read, nothing waits for the device.
"""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby, islice

import torch

from endstop.checkpoint import Checkpoint
from endstop.contract.errors import EndstopError, EngineError, SamplingError
from endstop.contract.sample import Chunk
from endstop.engine.beam_searches import BeamSearches, Outcome
from endstop.engine.beams import best_next, raw_logprobs
from endstop.engine.drafts import Drafter
from endstop.engine.lora import LoraLayers, Matrices
from endstop.engine.mask_turn import MaskTurn
from endstop.engine.options import EngineOptions
from endstop.engine.pages import PagePool
from endstop.engine.prompt_scores import score_prompts
from endstop.engine.routing import RoutingLog
from endstop.engine.runner import Runner
from endstop.engine.scheduler import Scheduler
from endstop.engine.sequence import Sequence, Span
from endstop.engine.weights import WeightTable
from endstop.kernels import layout as at
from endstop.sampling.batch import sample_batch
from endstop.sampling.devices import kernels_for
from endstop.sampling.finish import Finisher, Run
from endstop.sampling.logprobs import top_logprobs
from endstop.sampling.row import Draw, Row
from endstop.sampling.transfer import take_rows


@dataclass
class _Work:
    """A span, and what is to be drawn at its end."""

    span: Span[Sequence]
    rows: list[Row] = field(default_factory=list)
    error: SamplingError | None = None
    first_row: int = 0  # where the logits for `rows` begin


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions,
        runner: Runner,
        weights: WeightTable,
        pool: PagePool,
        drafter: Drafter | None,
        routing: RoutingLog,
        device: torch.device,
        context_length: int,
    ) -> None:
        self.runner, self.routing, self.context_length = runner, routing, context_length
        limits = options.max_batch_tokens, options.max_sequences
        self.scheduler = Scheduler(pool, *limits, runner.splits_prompts)
        self.steps = 0
        self._weights, self._version = weights, "default"  # as vLLM and SGLang name theirs
        self._pool, self._drafter, self._draft_tokens = pool, drafter, options.draft_tokens
        self._kernels = kernels_for(device)
        self._finisher = Finisher(checkpoint, checkpoint.vocab_size, device, self._kernels.finish)
        self._searches = BeamSearches(self.scheduler)

    def add(self, sequence: Sequence) -> None:
        (self._searches if sequence.sample.params.beam_width > 1 else self.scheduler).add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.sample.params.beam_width > 1:
            self._searches.remove(sequence)
            return
        self.scheduler.remove(sequence)
        if self._drafter:
            self._drafter.forget(sequence)

    def update_weights(self, tensors: Mapping[str, torch.Tensor], version: str) -> None:
        """Running sequences are computed again, so each later logprob is the new weights' own."""
        checked = self._weights.checked(tensors)
        self.begin_version(f"{version} (incomplete)")
        self._weights.replace(checked)
        self._version = version

    def lora_layers(self, matrices: Matrices) -> LoraLayers:
        return LoraLayers(self._weights.model, matrices)

    def begin_version(self, version: str) -> None:
        """Drop all that was computed with the weights so far."""
        self._searches.restart()
        for sequence in self.scheduler.preempt_all():
            sequence.forget_prompt_logprobs()
        self._pool.forget_prefixes()
        self._version = version

    @torch.inference_mode()
    def step(self) -> list[Outcome]:
        self.steps += 1
        turn = MaskTurn()
        spans = self.scheduler.schedule(turn)
        if not spans:
            return []
        spans.sort(key=lambda span: id(span.sequence.lora))
        now = time.monotonic()
        for span in spans:
            span.sequence.started_at = span.sequence.started_at or now
        try:
            work = self._prepare(spans, turn)
            outcomes = self._sample(work, self._logits(spans))
        except Exception as error:  # such as running out of memory; the next step may fit
            self._pool.forget_prefixes()
            failure = EngineError(f"The model failed: {type(error).__name__}: {error}")
            return [each for span in spans for each in self._fail(span.sequence, failure)]
        for each in work:
            outcomes += self._fail(each.span.sequence, each.error) if each.error else ()
        outcomes += self._searches.advance(each.span.sequence for each in work if each.rows)
        for sequence, chunk in outcomes:
            if isinstance(chunk, Chunk):
                chunk.weight_versions = [self._version] * len(chunk.token_ids)
                chunk.started_at = sequence.started_at
        return outcomes

    def _logits(self, spans: list[Span[Sequence]]) -> torch.Tensor:
        """The spans of each LoRA adapter are neighbours, and are run together."""
        parts = []
        for lora, neighbours in groupby(spans, lambda span: span.sequence.lora):
            group = list(neighbours)
            self.routing.begin_step()
            with lora.applied() if lora else nullcontext():
                parts.append(self.runner.run(group))
            self.routing.store(group)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _sample(self, work: list[_Work], logits: torch.Tensor) -> list[Outcome]:
        """Draw and judge each sequence's next tokens, and collect each beam's candidates."""
        of_beam = self._searches.of_beam
        sampled = [each for each in work if each.rows and each.span.sequence not in of_beam]
        beams = [each for each in work if each.rows and each.span.sequence in of_beam]
        rows = [row for each in sampled for row in each.rows]
        draws = sample_batch(_logits_of(sampled, logits), rows, self._kernels.sample)
        offers = [
            best_next(
                logits[beam.first_row],
                beam.rows[0],
                beam.span.sequence.sample,
                self._kernels.sample,
            )
            for beam in beams
        ]
        runs = [_run(each.span.sequence, each.span.draft) for each in sampled]
        for beam, (token_ids, _) in zip(beams, offers, strict=True):
            runs += [_run(beam.span.sequence, [])] * len(token_ids)
        token_ids = torch.cat([draws.token_ids, *(token_ids for token_ids, _ in offers)])
        judged_runs = self._finisher.judge(token_ids, runs)
        score_prompts([each.span for each in work], logits, self._kernels.sample)
        judgements = iter(judged_runs.tolist())

        for each in work:
            each.span.sequence.computed = each.span.stop
        drawn = iter(draws.to_host())
        outcomes = []
        for each in sampled:
            outcomes += self._keep(each, list(islice(drawn, len(each.rows))), next(judgements))
        for beam, (token_ids, logprobs) in zip(beams, offers, strict=True):
            judged = list(islice(judgements, len(token_ids)))
            self._offer(beam, logits[beam.first_row], token_ids.tolist(), logprobs.tolist(), judged)
        return outcomes

    def _prepare(self, spans: list[Span[Sequence]], turn: MaskTurn) -> list[_Work]:
        """Add drafts to the spans, and work out what is banned at each place to be drawn."""
        drafts = self._drafts(spans)
        work, logit_count = [_Work(span) for span in spans], 0
        for each in work:
            span = each.span
            if span.reaches_the_end:
                draft = drafts.get(span.sequence, [])
                try:
                    rows = span.sequence.rows(draft, turn)
                    self.scheduler.add_draft(span, draft[: len(rows) - 1])
                    each.rows = rows[: len(span.draft) + 1]
                except SamplingError as error:
                    each.error = error
            logit_count += span.logit_count
            each.first_row = logit_count - (len(span.draft) + 1 if span.reaches_the_end else 0)
        return work

    def _drafts(self, spans: list[Span[Sequence]]) -> dict[Sequence, list[int]]:
        """Tokens that are to be scored are a draft that is always right, so they run as prefill."""
        wanted, forced, spare = {}, {}, self.scheduler.spare_tokens
        for span in spans:
            sequence, sample = span.sequence, span.sequence.sample
            done = len(sequence.output_token_ids)
            count = min(sample.max_tokens - done - 1, spare)
            if count <= 0 or not span.reaches_the_end or sample.params.beam_width > 1:
                continue
            if sample.forced_token_ids and self.runner.splits_prompts:
                forced[sequence] = list(sample.forced_token_ids[done : done + count])
                spare -= count
            elif self._drafter:
                wanted[sequence] = min(self._draft_tokens, count)
                spare -= wanted[sequence]
        return forced | (self._drafter.propose(wanted) if self._drafter else {})

    def _keep(
        self, work: _Work, drawn: list[Draw | SamplingError], judgement: list[int]
    ) -> list[Outcome]:
        sequence, kept = work.span.sequence, judgement[at.KEPT]
        draws = [draw for draw in drawn[:kept] if isinstance(draw, Draw)]
        chunk = Chunk(
            [draw.token_id for draw in draws],
            [draw.logprob for draw in draws if draw.logprob is not None],
            [draw.top_logprobs for draw in draws if draw.top_logprobs is not None],
        )
        if not sequence.output_token_ids and sequence.sample.params.prompt_logprobs is not None:
            chunk.prompt_logprobs = sequence.prompt_logprobs
            chunk.prompt_top_logprobs = sequence.prompt_top_logprobs
        if sequence.sample.params.return_kept_sets:
            chunk.kept_sets = [draw.kept_set for draw in draws]
        if sequence.sample.params.return_routed_experts:
            self._add_routed_experts(chunk, sequence)
        try:
            for token in chunk.token_ids:
                sequence.append(token)
        except SamplingError as error:
            work.error = error
        sequence.computed = len(sequence.token_ids) - 1
        sequence.stop_state = judgement[at.NEW_STATE]
        if judgement[at.REASON] == at.FAILED and isinstance(failure := drawn[kept], SamplingError):
            work.error = failure
        elif judgement[at.REASON] != at.GOES_ON:
            self.remove(sequence)
            chunk.finished = work.error is None
        return [(sequence, chunk)] if draws or chunk.finished else []

    def _add_routed_experts(self, chunk: Chunk, sequence: Sequence) -> None:
        sample, last = sequence.sample, len(sequence.token_ids) - 1
        is_first = len(sequence.output_token_ids) == len(sample.output_token_ids)
        start = sample.first_expert_row if is_first else last
        chunk.set_routed_experts(self.routing.read(sequence, start, last + len(chunk.token_ids)))

    def _offer(
        self,
        beam: _Work,
        logits: torch.Tensor,
        token_ids: list[int],
        logprobs: list[list[float]],
        judgements: list[list[int]],
    ) -> None:
        sequence, params = beam.span.sequence, beam.span.sequence.sample.params
        raw_top = None
        if params.logprobs and params.logprobs_mode == "raw":
            raw_top = top_logprobs(raw_logprobs(logits, self._kernels.sample), params.logprobs)
        try:
            search = self._searches.of_beam[sequence]
            search.offer(sequence, token_ids, logprobs, judgements, raw_top)
        except SamplingError as error:
            beam.error = error

    def _fail(self, sequence: Sequence, error: EndstopError) -> list[Outcome]:
        if sequence.sample.params.beam_width > 1:
            is_searching = sequence in self._searches.of_beam
            return self._searches.fail(sequence, error) if is_searching else []
        self.remove(sequence)
        return [(sequence, error)]


def _run(sequence: Sequence, draft: list[int]) -> Run:
    return Run(sequence.sample, sequence.stop_state, len(sequence.output_token_ids), draft)


def _logits_of(work: list[_Work], logits: torch.Tensor) -> torch.Tensor:
    return take_rows(
        logits, [each.first_row + row for each in work for row in range(len(each.rows))]
    )
