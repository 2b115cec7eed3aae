"""`OutsideBackend`: the contract on top of any connection to an engine."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from endstop.backends import weight_versions
from endstop.backends.outside import probing
from endstop.backends.outside.bans import Bans
from endstop.backends.outside.connection import Connection
from endstop.backends.outside.dialect import Leg
from endstop.backends.outside.leg_planner import LegPlanner
from endstop.backends.outside.review import mode_to_ask_for, review
from endstop.backends.protocol import Job, Opening, Weights
from endstop.contract.errors import EngineError, EngineUnavailableError, RefusedError, SettingError
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Chunk
from endstop.contract.support import Verdict

_log = logging.getLogger("endstop")
_T = TypeVar("_T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
_PLAIN_REDRAWS = 8  # on an engine that cannot ban, before the next best token is taken
_MOST_REDRAWS = 64


@dataclass(eq=False)
class _Loaded:
    """The weights from one update to the next."""

    version: str | None = None


class OutsideBackend:
    replays_seeds = False

    def __init__(self, name: str, opening: Opening, connection: Connection) -> None:
        self.name = name
        self.connection = connection
        self._checkpoint = opening.checkpoint
        self._max_model_len = opening.max_model_len
        self._options = connection.options
        self._loaded = _Loaded()
        self._why_down: str | None = None  # from a failed health check to the next start
        self._slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None
        self._mode: asyncio.Future[str | None] | None = None

    async def start(self) -> None:
        connection, self._why_down = self.connection, None
        await self._retrying(connection.start)
        await self._retrying(lambda: probing.check_tokenizer(connection, self._checkpoint))
        served, limit = connection.context_length, self._max_model_len
        known = [length for length in (served, limit) if length]
        self.context_length = min(known) if known else self._checkpoint.usable_context(None)
        stated = self._options.engine_logprobs_mode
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
        load = getattr(self.connection, "load_weights", None)
        if load is None or not isinstance(weights, Path):
            raise RefusedError(
                f"The {self.name} backend refuses these weights: only vLLM and SGLang "
                "take any, and only as a folder that they can read."
            )
        self._loaded = _Loaded()
        await load(str(weights), version)
        self._loaded = _Loaded(version)

    async def review(self, job: Job) -> list[Verdict]:
        job = self._fitted(job)
        mode = None if job.sample.params.logprobs is None else await self._logprobs_mode(job)
        return list(review(self.connection.dialect, job, mode))

    async def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        job = self._fitted(job)
        dialect, sample = self.connection.dialect, job.sample
        planner = LegPlanner(dialect, job, self._options.always_stream)
        bans = Bans(job, self._checkpoint.model_vocab_size)
        failures = 0
        async with self._slot():
            if self._why_down:
                raise EngineUnavailableError(self._why_down)
            if sample.params.prompt_logprobs is not None and not bans.output:
                yield await self._score_prompt(job)
            while True:  # the driver closes this generator at the sample's end
                before, loaded = (len(bans.output), len(bans.rejected)), self._loaded
                try:
                    async with aclosing(self._run(job, planner.next_leg(bans), bans)) as chunks:
                        async for chunk in chunks:
                            kept = bans.take(chunk.token_ids)
                            if chunk.extra or loaded.version:
                                chunk.extra = self._placed(chunk, loaded, before[0], bans)
                            if kept < len(chunk.token_ids):
                                yield chunk.head(kept)
                                break
                            yield chunk
                except EngineUnavailableError as error:
                    if len(bans.output) > before[0]:
                        _log.info("Resuming a request after: %s", error)
                        return  # the driver resumes, and knows that the seed replays no more
                    await pause_or_raise(error, failures := failures + 1, self._options.max_retries)
                    continue
                failures = 0
                if before == (len(bans.output), len(bans.rejected)):
                    return

    def _slot(self) -> asyncio.Semaphore:
        """A semaphore serves one loop, and an `AsyncLLM` may outlive an `asyncio.run`."""
        loop = asyncio.get_running_loop()
        if self._slots is None or self._slots[0] is not loop:
            count = self._options.max_concurrency or self.connection.concurrency
            self._slots = loop, asyncio.Semaphore(count)
        return self._slots[1]

    def _run(self, job: Job, leg: Leg, bans: Bans) -> AsyncGenerator[Chunk, None]:
        dialect, redraws = self.connection.dialect, len(bans.rejected)
        if dialect.picks_logprobs_mode:
            mode = {"logprobs_mode": mode_to_ask_for(dialect, job.sample)}
            leg = replace(leg, params=leg.params.model_copy(update=mode))
        if redraws > _MOST_REDRAWS:
            raise EngineError(
                f"{self.name} keeps giving banned tokens, such as {bans.rejected[-1]}."
            )
        if dialect.allows_by == "nothing" and redraws > _PLAIN_REDRAWS * bool(
            leg.params.temperature
        ):
            return probing.best_allowed(self.connection, leg, bans.allowed())
        return self.connection.run(leg)

    def _placed(self, chunk: Chunk, loaded: _Loaded, start: int, bans: Bans) -> dict[str, Any]:
        """The extras of a leg that began at `start`, under the weights `loaded`."""
        # A later leg's other extras describe only a part of the sample.
        extra, key = {} if start else chunk.extra, weight_versions.KEY
        if told := chunk.extra.get(key):
            if told[-1]["version"] != loaded.version:  # someone else updates them too
                loaded.version = None
            return extra | {key: weight_versions.shifted(told, start)}
        if loaded is self._loaded and loaded.version:
            # An engine tells only at a request's end, which one that we cut off never reaches.
            whole = {"version": loaded.version, "start": start, "end": len(bans.output)}
            return extra | {key: [whole]}
        return extra

    def _fitted(self, job: Job) -> Job:
        """A top-k of the whole vocabulary means off, and fails an assertion in some engines."""
        params = job.sample.params
        if (params.top_k or 0) < self._checkpoint.model_vocab_size:
            return job
        sample = replace(job.sample, params=params.model_copy(update={"top_k": None}))
        return replace(job, sample=sample)

    async def _score_prompt(self, job: Job) -> Chunk:
        """In a leg of its own, since engines leave prompt logprobs out of streams."""
        count = job.sample.params.prompt_logprobs
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=count)
        leg = Leg(job.sample.prompt_token_ids, params)
        scored = await self._retrying(lambda: probing.run_whole(self.connection, leg))
        if len(scored.prompt_logprobs or ()) != len(leg.prompt_token_ids) - 1:
            raise EngineError(f"{self.name} did not give a logprob for each prompt token.")
        return replace(scored, token_ids=[], logprobs=None, top_logprobs=None, extra={})

    async def _logprobs_mode(self, job: Job) -> str | None:
        connection = self.connection
        dialect = connection.dialect
        if dialect.picks_logprobs_mode or len(dialect.logprob_stages) == 1:
            return mode_to_ask_for(dialect, job.sample)
        if known := self._options.engine_logprobs_mode or connection.logprobs_mode:
            return known
        found = self._mode
        if found is None or (found.done() and (found.cancelled() or found.exception())):
            finding = self._retrying(lambda: probing.logprobs_mode(connection, self._checkpoint))
            found = self._mode = asyncio.ensure_future(finding)
        return found.result() if found.done() else await asyncio.shield(found)

    async def _retrying(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        failures = 0
        while True:
            try:
                return await attempt()
            except EngineUnavailableError as error:
                await pause_or_raise(error, failures := failures + 1, self._options.max_retries)


async def pause_or_raise(error: EngineUnavailableError, failures: int, max_retries: int) -> None:
    if failures > max_retries:
        raise error
    pause = _FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 10) * random.uniform(0.5, 1)
    pause = min(_LONGEST_PAUSE_SECONDS, max(pause, error.retry_after))
    _log.info("Trying again in %.1f s after: %s", pause, error)
    await asyncio.sleep(pause)
