"""The settings that no backend sees: those about reasoning, and `repetition_detection`.

They mean the same everywhere because they are upheld here. The `StopMatcher` finds their ends in a
stream. A sample is cut in two where its reasoning is over budget, and where an outside engine can
be handed the grammar of the answer. Each part is a continuation of its own.
"""

import codecs
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from endstop.backends.continuation import LeasingBackend, continuation
from endstop.backends.protocol import Backend, Job
from endstop.contract.errors import SamplingError
from endstop.contract.layers import is_in_use
from endstop.contract.params import ABOVE_THE_BACKEND, NEUTRAL, Kind
from endstop.contract.reasoning import Phase, PromptReasoning
from endstop.contract.sample import Chunk, Sample
from endstop.contract.seeds import resume_seed


def for_the_backend(job: Job) -> Job:
    """The job without those settings. It is streamed, since only the client sees where it ends."""
    params = job.sample.params
    if not is_in_use(params, Kind.REASONING, Kind.REPETITION):
        return job
    left_out = {name: NEUTRAL[name] for name in ABOVE_THE_BACKEND}
    left_out |= {"stop": ()} if params.stop_scope == "answer" else {}
    has_phases = params.thinking_budget is not None or _is_scoped(job.sample)
    is_watched = has_phases or bool(params.repetition_detection or params.stop)
    return replace(
        job,
        sample=job.sample.with_settings(**left_out),
        streamed=job.streamed or is_watched,
        goes_on_later=has_phases,
    )


def in_phases(backend: Backend, job: Job) -> AsyncGenerator[Chunk, None]:
    """Yield verdicts and tokens, the inserted ones too, until the caller closes this."""
    sample, plain_job = job.sample, for_the_backend(job)
    hands_over = _is_scoped(sample) and isinstance(backend, LeasingBackend)
    if sample.reasoning and (hands_over or sample.params.thinking_budget is not None):
        watch = _ReasoningWatch(sample.reasoning, sample.params.thinking_budget, hands_over)
        return _parts(backend, plain_job, watch)
    return continuation(backend, plain_job)


def _is_scoped(sample: Sample) -> bool:
    return bool(sample.params.constraint) and sample.params.constraint_scope == "answer"


class _ReasoningWatch:
    """Follows one sample's output, and says where a part of it ends."""

    def __init__(self, reasoning: PromptReasoning, budget: int | None, hands_over: bool) -> None:
        self.closer_ids, self._reader = list(reasoning.closer_ids), reasoning.reader
        self._place, self._budget, self._hands_over = reasoning.start, budget, hands_over
        self._spent = 0
        self._unfinished = b""  # the start of a character

    @property
    def is_over_budget(self) -> bool:
        is_spent = self._budget is not None and self._spent >= self._budget
        return is_spent and self._place.phase is Phase.REASONING and not self._unfinished

    def end_of_part(self, token_ids: Sequence[int]) -> int | None:
        """Follow the tokens up to the end of this part, and return their count if it comes."""
        if token_ids and self.is_over_budget:
            return 0
        for count, token in enumerate(token_ids, 1):
            if self._place.phase is Phase.ANSWER or not self._reader.knows(token):
                break
            if (self.follow(token) and self._hands_over) or self.is_over_budget:
                return count
        return None

    def follow(self, token: int) -> bool:
        """Whether the token opens or closes the reasoning."""
        was_open = self._place.phase is Phase.REASONING
        self._place, _ = self._reader.step(self._place, token)
        self._spent += was_open
        data = self._unfinished + self._reader.token_bytes[token]
        self._unfinished = data[codecs.utf_8_decode(data, "replace", False)[1] :]
        return was_open != (self._place.phase is Phase.REASONING)


async def _parts(backend: Backend, job: Job, watch: _ReasoningWatch) -> AsyncGenerator[Chunk, None]:
    sample, output, seed = job.sample, list(job.sample.output_token_ids), job.sample.params.seed
    for token in output:
        watch.follow(token)
    planned = False
    while True:
        # Even with no budget left, the engine is asked: for its verdicts and prompt logprobs.
        async with aclosing(continuation(backend, job, planned)) as chunks:
            async for chunk in chunks:
                count = watch.end_of_part(chunk.token_ids)
                output += chunk.token_ids[:count]
                yield chunk if count is None else replace(chunk.head(count), aborted=chunk.aborted)
                if count is not None:
                    break
        if watch.is_over_budget:
            await _check_grammar_allows(job, output, watch.closer_ids)
            for token in watch.closer_ids:
                watch.follow(token)
            output += watch.closer_ids
            yield _inserted(watch.closer_ids)
        rest, planned = sample.after(output), True
        if seed is not None and not backend.replays_seeds:  # or it would draw the same noise again
            rest = rest.with_settings(seed=resume_seed(seed, len(output)))
        job = replace(job, sample=rest)


def _inserted(token_ids: list[int]) -> Chunk:
    tops = [{token: 0.0} for token in token_ids]
    return Chunk(token_ids[:], [0.0] * len(tops), tops, inserted=[True] * len(tops))


async def _check_grammar_allows(job: Job, output: list[int], closer_ids: list[int]) -> None:
    if job.grammar:
        await job.grammar.catch_up(output)
        cursor = job.grammar.cursor(job.sample.after(output))
        if not all(map(cursor.try_consume, closer_ids)):
            raise SamplingError(
                "thinking_budget is spent, but the constraint does not let the reasoning close. "
                'Give constraint_scope="answer", or leave one of them out.'
            )
