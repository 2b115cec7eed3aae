"""`OutsideBackend`: the contract on top of any connection to an engine."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TypeVar

from endstop.backends.continuation import Lease, LeasingBackend, Retries
from endstop.backends.outside import probing
from endstop.backends.outside.bans import Bans
from endstop.backends.outside.connection import Connection
from endstop.backends.outside.dialect import Leg
from endstop.backends.outside.leg_planner import LegPlanner
from endstop.backends.outside.logprob_modes import mode_to_ask_for
from endstop.backends.outside.review import review
from endstop.backends.protocol import Job, Opening, Weights
from endstop.contract.errors import EngineError, EngineUnavailableError, RefusedError, SettingError
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Chunk
from endstop.contract.support import Verdict

_T = TypeVar("_T")
_PLAIN_REDRAWS = 8  # on an engine that cannot ban, before the next best token is taken


@dataclass(eq=False)
class _Loaded:
    """The weights from one update to the next."""

    version: str | None = None


class OutsideBackend(LeasingBackend):
    """One engine that is not ours, in process or behind one URL."""

    replays_seeds = False

    def __init__(self, name: str, opening: Opening, connection: Connection) -> None:
        self.name, self.connection, self.checkpoint = name, connection, opening.checkpoint
        self.retries = Retries(connection.options.max_retries)
        self.loaded = _Loaded()
        self._max_model_len = opening.max_model_len
        self._why_down: str | None = None  # from a failed health check to the next start
        self._slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None
        self._mode: asyncio.Future[str | None] | None = None

    async def start(self) -> None:
        connection, self._why_down = self.connection, None
        await self._retrying(connection.start)
        await self._retrying(lambda: probing.check_tokenizer(connection, self.checkpoint))
        served, limit = connection.context_length, self._max_model_len
        known = [length for length in (served, limit) if length]
        self.context_length = min(known) if known else self.checkpoint.usable_context(None)
        stated = connection.options.engine_logprobs_mode
        if stated and stated not in connection.dialect.logprob_stages:
            modes = ", ".join(connection.dialect.logprob_stages)
            raise SettingError(f"engine_logprobs_mode on {self.name} is one of: {modes}.")

    async def close(self) -> None:
        await self.connection.close()

    async def check_health(self) -> None:
        try:
            await self.connection.check_health()
        except EngineUnavailableError as error:
            self._why_down = str(error)
            raise

    async def weight_version(self) -> str | None:
        return await self.connection.weight_version()

    async def update_weights(self, weights: Weights, version: str) -> None:
        if not (self.connection.loads_weights and isinstance(weights, Path)):
            way_out = "Save them to a folder that it can read, and give that."
            way_out = way_out if self.connection.loads_weights else "Restart it on them."
            raise RefusedError(f"The {self.name} backend refuses these weights. {way_out}")
        self.loaded = _Loaded()
        await self.connection.load_weights(str(weights), version)
        self.loaded = _Loaded(version)

    @asynccontextmanager
    async def lease(self, job: Job) -> AsyncIterator[Lease]:
        """A sample keeps its slot from leg to leg, so that its prompt stays cached."""
        loop = asyncio.get_running_loop()
        if self._slots is None or self._slots[0] is not loop:  # an LLM may outlive an asyncio.run
            slots = self.connection.options.max_concurrency or self.connection.concurrency
            self._slots = loop, asyncio.Semaphore(slots)
        # A top-k of the whole vocabulary means off, and fails an assertion in some engines.
        if (job.sample.params.top_k or 0) >= self.checkpoint.model_vocab_size:
            job = replace(job, sample=job.sample.with_settings(top_k=None))
        async with self._slots[1]:
            if self._why_down:
                raise EngineUnavailableError(self._why_down)
            yield _OutsideLease(self, job)

    async def logprobs_mode(self, job: Job) -> str | None:
        """The mode that the engine will give for this job, if that can be found out."""
        connection = self.connection
        dialect = connection.dialect
        if dialect.picks_logprobs_mode or len(dialect.logprob_stages) == 1:
            return mode_to_ask_for(dialect, job.sample)
        if known := connection.options.engine_logprobs_mode or connection.logprobs_mode:
            return known
        found = self._mode
        if found is None or (found.done() and (found.cancelled() or found.exception())):
            probe = probing.logprobs_mode(connection, self.checkpoint)
            found = self._mode = asyncio.ensure_future(probe)
        return found.result() if found.done() else await asyncio.shield(found)

    async def _retrying(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """For start-up. A sample's retries are the continuation loop's."""
        failures = count(1)
        while True:
            try:
                return await attempt()
            except EngineUnavailableError as error:
                await self.retries.wait_or_raise(error, next(failures))


class _OutsideLease(Lease):
    """Runs the legs that the planner gives, and drops what follows a banned token."""

    plans_legs = True
    backend: OutsideBackend

    def __init__(self, backend: OutsideBackend, job: Job) -> None:
        super().__init__(backend, job)
        connection = self._connection = backend.connection
        self._planner = LegPlanner(connection.dialect, job, connection.options.always_stream)
        self._bans = Bans(job, backend.checkpoint.model_vocab_size)
        self.rejected = self._bans.rejected

    async def review(self) -> list[Verdict]:
        wants_logprobs = self.job.sample.params.logprobs is not None
        mode = await self.backend.logprobs_mode(self.job) if wants_logprobs else None
        return list(review(self._connection.dialect, self.job, mode))

    async def run_leg(self, seed: int | None) -> AsyncGenerator[Chunk, None]:
        bans, params = self._bans, self.job.sample.params
        if params.prompt_logprobs is not None and not (bans.output or bans.rejected):
            yield await self._score_prompt()
        start, loaded, leg = len(bans.output), self.backend.loaded, self._planner.leg(bans, seed)
        plain_redraws = _PLAIN_REDRAWS if params.temperature else 0
        if self._connection.dialect.allows_by == "nothing" and len(bans.rejected) > plain_redraws:
            chunks = probing.best_allowed(self._connection, leg, bans.allowed())
        else:
            chunks = self._connection.run(leg)
        async with aclosing(chunks):
            async for chunk in chunks:
                kept = bans.take(chunk.token_ids)
                if chunk.extra or loaded.version:
                    self._label_versions(chunk, loaded, start)
                if kept < len(chunk.token_ids):
                    yield chunk.head(kept)
                    return
                yield chunk

    def _label_versions(self, chunk: Chunk, loaded: _Loaded, start: int) -> None:
        """For a chunk of the leg that began at `start`, under the weights `loaded`."""
        reported = chunk.extra.pop("weight_versions", None)
        if start:
            chunk.extra = {}  # a later leg's extras describe only a part of the sample
        if reported:
            if reported[-1]["version"] != loaded.version:  # someone else updates them too
                loaded.version = None
            shifted = [r | {"start": r["start"] + start, "end": r["end"] + start} for r in reported]
            chunk.extra["weight_versions"] = shifted
        elif loaded is self.backend.loaded and loaded.version:
            # An engine reports only at a request's end, which one that we cut off never reaches.
            chunk.weight_versions = [loaded.version] * len(chunk.token_ids)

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
