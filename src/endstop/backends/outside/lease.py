"""`OutsideLease`: one sample's legs on an outside engine, with each token checked and labelled."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from endstop.backends.completion_builder import check_logprobs
from endstop.backends.continuation import Lease
from endstop.backends.outside import probing
from endstop.backends.outside.bans import Bans
from endstop.backends.outside.connection import NO_MASS, Connection
from endstop.backends.outside.dialect import Leg
from endstop.backends.outside.plugin_planner import planner_for
from endstop.backends.outside.plugin_wire import read_records
from endstop.backends.outside.replay import read_masks
from endstop.backends.outside.review import review
from endstop.backends.outside.weight_keeper import WeightKeeper
from endstop.backends.protocol import Backend, Job
from endstop.contract.errors import EngineError, SamplingError, engine_fault
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Chunk
from endstop.contract.support import Verdict

_PLAIN_REDRAWS = 8  # on an engine that cannot ban, before the next best token is taken


class OutsideLease(Lease):
    """Runs the legs that the planner gives, and drops what follows a banned token."""

    plans_legs = True

    def __init__(
        self,
        backend: Backend,
        job: Job,
        connection: Connection,
        weights: WeightKeeper,
        logprobs_mode: str | None,
    ) -> None:
        super().__init__(backend, job)
        self._connection, self._weights, self._mode = connection, weights, logprobs_mode
        self._dialect = connection.dialect
        self._planner = planner_for(self._dialect, job, connection.options.always_stream)
        self._bans = Bans(job, connection.checkpoint.model_vocab_size)
        self.rejected = self._bans.rejected
        # Read once, since a setting is slow to look up, and these are needed at each token.
        params = job.sample.params
        self._top_count, self._wants_kept_sets = params.logprobs, params.return_kept_sets
        self._wants_experts = params.return_routed_experts

    async def review(self) -> list[Verdict]:
        return list(review(self._dialect, self.job, self._mode))

    async def run_leg(self, seed: int | None) -> AsyncGenerator[Chunk, None]:
        bans, weights, params = self._bans, self._weights, self.job.sample.params
        if params.prompt_logprobs is not None and not (bans.output or bans.rejected):
            yield await self._score_prompt()
        start, leg = len(bans.output), self._planner.leg(bans, seed)
        if leg.verdicts:
            yield Chunk([], verdicts=leg.verdicts)
        version_at_start, unclear_updates = weights.held.version, weights.unclear_updates
        weights.open_streams += leg.streamed
        try:
            async with aclosing(self._chunks(leg)) as chunks:
                async for chunk in chunks:
                    weights.chunks_read += 1
                    failure = self._read(chunk, leg)
                    ids = chunk.token_ids
                    kept = await bans.take_in_turns(ids) if self.job.grammar else bans.take(ids)
                    if chunk.extra or weights.assumed_version:
                        may_assume = unclear_updates == weights.unclear_updates
                        self._label(chunk, leg, start, version_at_start, may_assume)
                    if kept < len(ids):
                        yield chunk.head(kept)
                        return
                    yield chunk
                    if failure:  # unless the sample has ended before it
                        raise failure
            return
        except EngineError as error:
            gave_nothing = len(bans.output) == start and not bans.rejected
            if not (leg.params.grammar and gave_nothing and probing.is_refusal(error)):
                raise
        finally:
            weights.open_streams -= leg.streamed
        # If the grammar was not the cause, the engine says the same again.
        self._dialect = self._dialect.changed(grammar_text=lambda ebnf, ending_ids: None)
        self._planner = planner_for(self._dialect, self.job, self._connection.options.always_stream)
        yield Chunk([], verdicts=await self.review())
        async with aclosing(self.run_leg(seed)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _chunks(self, leg: Leg) -> AsyncGenerator[Chunk, None]:
        plain_redraws = _PLAIN_REDRAWS if self.job.sample.params.temperature else 0
        if self._dialect.allows_by == "nothing" and len(self.rejected) > plain_redraws:
            return probing.best_allowed(self._connection, leg, self._bans.allowed())
        return self._connection.run(self._dialect.independent(leg))

    def _read(self, chunk: Chunk, leg: Leg) -> SamplingError | None:
        """Rubbish is caught inside the lease, so that a pool can go to another replica."""
        if self._weights.why_broken:
            raise engine_fault(self._weights.why_broken)
        failure = None
        if self._wants_experts and chunk.token_ids and not (chunk.routed_experts or chunk.aborted):
            raise engine_fault(
                "The engine did not give each token's routed experts. Check its log."
            )
        if leg.order:
            failure = read_records(chunk, self.job.sample.params)
        elif self._wants_kept_sets:
            read_masks(chunk, leg, self._bans.vocab_size)
        if chunk.logprobs and not leg.order and NO_MASS in chunk.logprobs:  # vLLM writes NaN so too
            raise SamplingError(
                "The engine sampled a token with no probability, as it does from NaN logits. "
                "Check the weights, and restart it, since its KV cache may hold NaN too."
            )
        if self._top_count is not None:
            check_logprobs(chunk, self._top_count)
        self._connection.check_ids(chunk.token_ids)
        return failure

    def _label(
        self, chunk: Chunk, leg: Leg, start: int, version_at_start: str | None, may_assume: bool
    ) -> None:
        """Give weight versions to a chunk of the leg that began at output position `start`."""
        weights = self._weights
        ranges = chunk.extra.pop("weight_versions", None)
        ranges = ranges and [each for each in ranges if weights.believed(each["version"])]
        # The engine's, as it sent the chunk.
        reported = weights.believed(chunk.extra.pop("weight_version", None))
        version = reported or (weights.assumed_version if may_assume else None)
        if start:
            chunk.extra = {}  # a later leg's extras describe only a part of the sample
        if ranges:
            reported = ranges[-1]["version"]
            shifted = [r | {"start": r["start"] + start, "end": r["end"] + start} for r in ranges]
            chunk.extra["weight_versions"] = shifted
        elif version and (leg.streamed or version == version_at_start):
            # Ranges come only at a request's end, if at all, which one that is cut never reaches.
            chunk.weight_versions = [version] * len(chunk.token_ids)
        if weights.held.version and reported not in (None, version_at_start, weights.held.version):
            weights.note_surprise()

    async def _score_prompt(self) -> Chunk:
        """In a request of its own, since engines leave prompt logprobs out of streams."""
        sample, top_count = self.job.sample, self.job.sample.params.prompt_logprobs
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=top_count)
        scored = await probing.run_whole(self._connection, Leg(sample.model_input, params))
        if len(scored.prompt_logprobs or ()) != len(sample.prompt_token_ids) - 1:
            raise EngineError(
                f"{self.backend.name} did not give a logprob for each prompt token. Check its log."
            )
        return replace(scored.head(0), extra={})
