"""The record of one sample: chunks go in, and deltas and a completion come out."""

from dataclasses import replace
from typing import Any

from endstop.backends import weight_versions
from endstop.backends.protocol import Job
from endstop.contract.completion import Completion, Delta, TopLogprobs
from endstop.contract.errors import EngineError, PromptError
from endstop.contract.sample import Chunk, Sample
from endstop.contract.stop_matcher import StopMatcher
from endstop.contract.vocabulary import Vocabulary


class CompletionBuilder:
    def __init__(self, vocabulary: Vocabulary, sample: Sample) -> None:
        self.sample = sample
        self.matcher = StopMatcher(vocabulary, sample.params)
        self.seed = sample.params.seed
        self.approximate: list[str] = []
        self._last_delta: Delta | None = None
        self._logprobs: list[float] = []
        self._top_logprobs: list[TopLogprobs] = []
        self._prompt_logprobs: list[float] | None = None
        self._prompt_top_logprobs: list[TopLogprobs] | None = None
        self._extra: dict[str, Any] = {}

    def restore(self, aborted: Completion) -> None:
        """Stand where an aborted completion stood before it ended."""
        self.approximate = list(aborted.approximate)
        self.add(
            Chunk(
                aborted.token_ids,
                aborted.logprobs,
                aborted.top_logprobs,
                aborted.prompt_logprobs,
                aborted.prompt_top_logprobs,
                aborted.extra,
            )
        )

    def remainder(self) -> Sample:
        """The sample, with what is recorded as its output so far."""
        if not self.matcher.token_ids:
            return self.sample
        return replace(self.sample, output_token_ids=tuple(self.matcher.token_ids))

    def add(self, chunk: Chunk) -> Delta:
        """Keep the chunk's tokens up to the end of the sequence."""
        params, before = self.sample.params, len(self.matcher.token_ids)
        try:
            text = self.matcher.feed(chunk.token_ids)
        except PromptError as error:
            raise EngineError(f"{error} Is the engine serving another model?") from None
        if params.logprobs is not None:
            self._check_logprobs(chunk)
            kept = len(self.matcher.token_ids) - before
            self._logprobs += (chunk.logprobs or [])[:kept]
            self._top_logprobs += (chunk.top_logprobs or [])[:kept]
        if self._prompt_logprobs is None and params.prompt_logprobs is not None:
            self._prompt_logprobs = chunk.prompt_logprobs
            self._prompt_top_logprobs = (
                chunk.prompt_top_logprobs if params.prompt_logprobs else None
            )
        if chunk.extra:
            self._add_extra(chunk.extra)
        delta = self._delta(text, before)
        if self.matcher.finish_reason:
            self._last_delta = delta
        return delta

    def end(self) -> Delta:
        """The delta that ended the sample. One that has not ended is aborted."""
        return self._last_delta or self._delta(self.matcher.abort(), len(self.matcher.token_ids))

    def completion(self, job: Job | None) -> Completion:
        sample, matcher = self.sample, self.matcher
        assert matcher.finish_reason is not None
        complete = False if sample.params.constraint else None
        if job and job.grammar:
            output = matcher.token_ids[: -1 if isinstance(matcher.stop_reason, int) else None]
            complete = job.grammar.is_satisfied_by(output, matcher.cut_bytes)
        whole = self._delta(matcher.text, 0)
        return Completion(
            text=whole.text,
            finish_reason=matcher.finish_reason,
            stop_reason=matcher.stop_reason,
            token_ids=whole.token_ids,
            logprobs=whole.logprobs,
            top_logprobs=whole.top_logprobs,
            logprobs_mode=sample.params.logprobs_mode,
            prompt_token_ids=list(sample.prompt_token_ids),
            prompt_logprobs=self._prompt_logprobs,
            prompt_top_logprobs=self._prompt_top_logprobs,
            request_index=sample.request_index,
            index=sample.index,
            seed=self.seed,
            grammar_complete=complete,
            approximate=self.approximate,
            extra=self._extra,
            params=sample.params,
        )

    def _delta(self, text: str, start: int) -> Delta:
        params = self.sample.params
        return Delta(
            text=text,
            token_ids=self.matcher.token_ids[start:],
            logprobs=None if params.logprobs is None else self._logprobs[start:],
            top_logprobs=self._top_logprobs[start:] if params.logprobs else None,
            request_index=self.sample.request_index,
            index=self.sample.index,
        )

    def _add_extra(self, extra: dict[str, Any]) -> None:
        """Later values replace earlier ones, but the ranges of weight versions add up."""
        key, earlier = weight_versions.KEY, self._extra
        self._extra = earlier | extra
        if key in extra:
            later = weight_versions.clipped(extra[key], len(self.matcher.token_ids))
            self._extra[key] = weight_versions.merged(earlier.get(key, []), later)

    def _check_logprobs(self, chunk: Chunk) -> None:
        count, asked = len(chunk.token_ids), self.sample.params.logprobs
        if len(chunk.logprobs or ()) != count:
            raise EngineError(
                f"The engine gave {len(chunk.logprobs or ())} logprobs for {count} ids."
            )
        if asked and len(chunk.top_logprobs or ()) != count:
            raise EngineError("The engine did not give top logprobs for each token.")
