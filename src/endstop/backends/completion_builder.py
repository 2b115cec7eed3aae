"""`CompletionBuilder`: one sample's chunks go in, and deltas and a completion come out."""

import time
from typing import Any

from endstop.contract.completion import Completion, Delta, Timing, TopLogprobs
from endstop.contract.errors import EngineError, PromptError, SettingError, engine_fault
from endstop.contract.replay import ExpertRows, KeptSets, replay_data_in
from endstop.contract.sample import Chunk, Sample
from endstop.contract.stop_matcher import StopMatcher, StopState
from endstop.contract.support import Verdict
from endstop.contract.token_columns import TokenColumns
from endstop.contract.vocabulary import Vocabulary

_IN_DELTAS_TOO = [name for name in Delta.__slots__ if name in Completion.__dataclass_fields__]


class CompletionBuilder:
    """Joins a sample's token columns, and cuts them where its `StopMatcher` ends the sequence."""

    def __init__(self, vocabulary: Vocabulary, sample: Sample) -> None:
        self.sample = sample
        state = StopState(reasoning=sample.reasoning.start) if sample.reasoning else None
        self.matcher = StopMatcher(vocabulary, sample.params, state)
        self._columns = TokenColumns([])
        self._seed, self._logprobs_mode = sample.params.seed, sample.params.logprobs_mode
        # Read once, since a setting is slow to look up, and these are needed at each token.
        self._top_count = sample.params.logprobs
        self._prompt_top_count = sample.params.prompt_logprobs
        self._approximate: list[str] = []
        self._last_delta: Delta | None = None
        self._prompt_logprobs: list[float] | None = None
        self._prompt_top_logprobs: list[TopLogprobs] | None = None
        self._extra: dict[str, Any] = {}
        self._earlier_experts: list[ExpertRows] = []  # from prefills, oldest first
        self._timing = Timing(time.monotonic())

    def restore(self, aborted: Completion) -> None:
        """Go back to where an aborted completion was before it ended."""
        self._approximate = list(aborted.approximate)
        if aborted.logprobs and "logprobs_mode" in aborted.approximate:
            self._logprobs_mode = aborted.logprobs_mode
        columns = aborted.token_ids, aborted.logprobs, aborted.top_logprobs
        prompt_columns = aborted.prompt_logprobs, aborted.prompt_top_logprobs
        inserted: list[bool | None] = [not sampled for sampled in aborted.loss_mask]
        made_anew = {"lora", *replay_data_in(aborted.extra)}
        extra = {k: v for k, v in aborted.extra.items() if k not in made_anew}
        chunk = Chunk(*columns, *prompt_columns, extra, inserted=inserted)
        if self.sample.params.return_kept_sets and aborted.token_ids and not aborted.kept_sets:
            raise SettingError(
                "This completion does not hold the kept sets of its tokens. Give its extra too, or "
                "turn return_kept_sets off."
            )
        chunk.kept_sets = [*aborted.kept_sets.split()] if aborted.kept_sets else None
        if (rows := ExpertRows.stored_in(aborted.extra)) is not None:
            self._earlier_experts.append(rows)
            own = rows.experts[len(rows.experts) - len(inserted) :]
            chunk.routed_experts = [
                None if i else row for i, row in zip(inserted, own, strict=True)
            ]
        self.add(chunk)

    def remainder(self) -> Sample:
        """The sample, with what is recorded as its output so far."""
        rest = self.sample.after(self._columns.token_ids)
        if self._earlier_experts and rest.params.return_routed_experts:  # it has the prompt's
            return rest.with_settings(routed_experts_start=len(rest.prompt_token_ids))
        return rest

    def label_from(self, start: int, version: str) -> None:
        """Give a weight version to each token from `start` on that has none."""
        columns = self._columns
        known = columns.weight_versions or [None] * len(columns.token_ids)
        columns.weight_versions = known[:start] + [each or version for each in known[start:]]

    def note_approximate(self, verdict: Verdict) -> None:
        if verdict.setting == "seed":
            self._seed = None
        if verdict.setting == "logprobs_mode" and verdict.actual:
            self._logprobs_mode = verdict.actual
        if verdict.setting not in self._approximate:
            self._approximate.append(verdict.setting)

    def add(self, chunk: Chunk) -> Delta:
        """Keep the chunk's tokens up to the end of the sequence."""
        matcher, before = self.matcher, len(self.matcher.token_ids)
        try:
            text = matcher.feed(chunk.token_ids)
        except PromptError as error:
            raise EngineError(f"{error} Is the engine serving another model?") from None
        if self._top_count is not None:
            check_logprobs(chunk, self._top_count)
        if (earlier := chunk.earlier_experts) is not None and len(earlier):
            end = len(self.sample.prompt_token_ids) + len(self._columns.token_ids) - 1
            self._earlier_experts.append(ExpertRows(end - len(earlier), earlier))
        self._columns.extend(chunk)
        if self._timing.first_token is None:
            self._note_start(chunk)
        elif chunk.token_ids:
            self._timing.last_token = time.monotonic()
        if matcher.finish_reason and len(matcher.token_ids) < len(self._columns.token_ids):
            self._columns = self._columns.sliced(0, len(matcher.token_ids))
        if self._prompt_top_count is not None and self._prompt_logprobs is None:
            self._prompt_logprobs = chunk.prompt_logprobs
            if self._prompt_top_count:
                self._prompt_top_logprobs = chunk.prompt_top_logprobs
        if chunk.extra:
            self._extra |= chunk.extra
            self._columns.set_versions(self._extra.pop("weight_versions", ()))
        if chunk.reseeded:
            self._seed = None
        delta = self._delta(text, before)
        if matcher.finish_reason:
            self._last_delta = delta
        return delta

    def end(self) -> Delta:
        """The delta that ended the sample. One that has not ended is aborted."""
        before = len(self.matcher.token_ids)
        return self._last_delta or self._delta(self.matcher.abort(), before)

    def content(self) -> tuple[list[int], int]:
        """What a grammar judges: the ids but for a stop id, and the bytes that a stop cuts off."""
        matcher = self.matcher
        ends_on_an_id = isinstance(matcher.stop_reason, int)
        return matcher.token_ids[: -1 if ends_on_an_id else None], matcher.cut_bytes

    def completion(self, grammar_complete: bool) -> Completion:
        sample, matcher = self.sample, self.matcher
        assert matcher.finish_reason is not None
        whole, versions = self._delta(matcher.text, 0), self._columns.version_ranges()
        own = {"weight_versions": versions, "inserted": whole.inserted, "lora": sample.params.lora}
        own |= self._replay_data(len(whole.token_ids))
        completion = Completion(
            **{name: getattr(whole, name) for name in _IN_DELTAS_TOO},
            finish_reason=matcher.finish_reason,
            stop_reason=matcher.stop_reason,
            prompt_token_ids=sample.prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            prompt_top_logprobs=self._prompt_top_logprobs,
            seed=self._seed,
            grammar_complete=grammar_complete if sample.params.constraint else None,
            extra=self._extra | {name: each for name, each in own.items() if each},
            params=sample.params,
        )
        completion.timing = self._timing
        if sample.reply:
            completion.reply_reader = sample.reply
        return completion

    def _replay_data(self, count: int) -> dict[str, Any]:
        params, columns, data = self.sample.params, self._columns, {}
        if params.return_kept_sets:
            data["kept_sets"] = KeptSets.of((columns.kept_sets or [None] * count)[:count])._asdict()
        last, start = len(self.sample.prompt_token_ids) - 1, self.sample.first_expert_row
        own = list(ExpertRows.runs(last, (columns.routed_experts or [])[:count]))
        if params.return_routed_experts and (parts := [*self._earlier_experts, *own]):
            rows = ExpertRows.joined(parts, start, last + count)
            for part in own:  # even if unknown: a later prefill is not what its logprob came from
                rows.experts[part.start - start : part.end - start] = part.experts
            data["routed_experts"] = rows.to_dict()
        return data

    def _note_start(self, chunk: Chunk) -> None:
        """A lease begins with a chunk that has no tokens."""
        timing, now = self._timing, time.monotonic()
        timing.started = chunk.started_at or timing.started or now
        if chunk.token_ids:
            timing.first_token = timing.last_token = now

    def _delta(self, text: str, start: int) -> Delta:
        columns = self._columns
        stop = len(self.matcher.token_ids)  # it may be holding the last few back
        delta = Delta(text=text, token_ids=columns.token_ids[start:stop])
        delta.request_index, delta.index = self.sample.request_index, self.sample.index
        delta.logprobs_mode = self._logprobs_mode
        delta.approximate += self._approximate
        if self._top_count is not None:
            delta.logprobs = (columns.logprobs or [])[start:stop]
        if self._top_count:
            delta.top_logprobs = (columns.top_logprobs or [])[start:stop]
        if columns.inserted:
            delta.inserted = columns.inserted_positions(start)
        return delta


def check_logprobs(chunk: Chunk, top_count: int) -> None:
    """`top_count` is the request's `logprobs`."""
    count, given = len(chunk.token_ids), len(chunk.logprobs or ())
    advice = "Check that the engine has logprobs turned on."
    if given != count:
        raise engine_fault(f"The engine gave {given} logprobs for {count} ids. {advice}")
    if top_count and len(chunk.top_logprobs or ()) != count:
        raise engine_fault(f"The engine did not give top logprobs for each token. {advice}")
