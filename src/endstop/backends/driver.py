"""The one driver: it feeds a backend's tokens to a record, which alone decides the end."""

import asyncio
import warnings
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from endstop.backends.completion_builder import CompletionBuilder
from endstop.backends.protocol import Backend, Job
from endstop.contract.completion import Completion, Delta
from endstop.contract.errors import ApproximateWarning, EndstopError, EngineError, RefusedError
from endstop.contract.seeds import resume_seed
from endstop.contract.support import Support, Verdict
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.cache import GrammarCache

DeltaSink = Callable[[Delta], None]


class Driver:
    def __init__(self, backend: Backend, vocabulary: Vocabulary, strict: bool) -> None:
        self._backend = backend
        self._strict = strict
        self._grammars = GrammarCache(vocabulary)
        self._warned: set[Verdict] = set()

    async def run(
        self, record: CompletionBuilder, sink: DeltaSink | None, is_aborted: Callable[[], bool]
    ) -> Completion:
        """Generate to the end. A cancel while `is_aborted()` ends the sample as `abort`."""
        job = None
        try:
            if not is_aborted():
                grammar = await self._grammars.get(record.sample.params)
                job = Job(record.sample, grammar, streamed=sink is not None)
                await self._generate(job, record, sink)
        except asyncio.CancelledError:
            if not is_aborted():
                raise
        except EndstopError:
            raise
        except Exception as error:
            raise EngineError(f"{self._backend.name}: {type(error).__name__}: {error}") from error
        last = record.end()
        last.completion = record.completion(job)
        if sink:
            sink(last)
        return last.completion

    async def _generate(self, job: Job, record: CompletionBuilder, sink: DeltaSink | None) -> None:
        """Until the sample ends or the engine gives it up. The last delta is left to `run`."""
        matcher = record.matcher
        # An engine that stops where the contract does not is asked again from there.
        while not matcher.finish_reason:
            before = len(matcher.token_ids)
            rest = await self._next_job(job, record)
            async with aclosing(self._backend.generate(rest)) as chunks:
                async for chunk in chunks:
                    delta = record.add(chunk)
                    if matcher.finish_reason:
                        return
                    if sink and delta.token_ids:
                        sink(delta)
                    if chunk.aborted:
                        return
            if len(matcher.token_ids) == before:
                raise EngineError(f"{self._backend.name} ended a request without giving a token.")

    async def _next_job(self, job: Job, record: CompletionBuilder) -> Job:
        sample = record.remainder()
        done, seed = len(sample.output_token_ids), sample.params.seed
        sampled = sample.params.temperature > 0
        if done and sampled and seed is not None and not self._backend.replays_seeds:
            # The same seed would draw the first tokens' noise again.
            record.seed = None
            params = sample.params.model_copy(update={"seed": resume_seed(seed, done)})
            sample = replace(sample, params=params)
        job = replace(job, sample=sample)
        for verdict in [*await self._backend.review(job), *_review_grammar(job)]:
            self._act_on(verdict, record)
        return job

    def _act_on(self, verdict: Verdict, record: CompletionBuilder) -> None:
        name, way_out = self._backend.name, verdict.way_out[:1].upper() + verdict.way_out[1:]
        if verdict.support is Support.REFUSED:
            raise RefusedError(
                f"The {name} backend refuses {verdict.setting}: {verdict.reason}. {way_out}."
            )
        if verdict.support is not Support.APPROXIMATE:
            return
        message = f"{verdict.setting} is approximate on the {name} backend: {verdict.reason}."
        if self._strict:
            raise RefusedError(f"{message} {way_out}, or turn strict off.")
        if verdict not in self._warned:
            self._warned.add(verdict)
            warnings.warn(f"{message} {way_out}.", ApproximateWarning, stacklevel=2)
        if verdict.setting == "seed":
            record.seed = None
        if verdict.setting not in record.approximate:
            record.approximate.append(verdict.setting)


def _review_grammar(job: Job) -> list[Verdict]:
    if not (job.grammar and job.grammar.unenforced_keywords):
        return []
    reason = f"XGrammar does not enforce {', '.join(job.grammar.unenforced_keywords)} as used here"
    return [Verdict("json_schema", Support.APPROXIMATE, reason, "write the schema without that")]
