"""The one loop that decides whether to ask an engine again, where, and with what seed.

A *leg* is one request to an engine. A sample takes more than one when the engine stops short of
the contract's end, when a banned token must be drawn again, or when a connection or a replica is
lost. A *lease* is a sample's turn on one engine, and lasts until that engine fails it.
"""

import asyncio
import logging
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass, replace

from endstop.backends.protocol import Backend, Job
from endstop.contract.errors import (
    EngineError,
    EnginePausedError,
    EngineUnavailableError,
    engine_fault,
)
from endstop.contract.layers import is_neutral
from endstop.contract.params import FIRST_RELEASE_SETTINGS
from endstop.contract.sample import Chunk
from endstop.contract.seeds import resume_seed
from endstop.contract.support import Verdict, unsupported

_log = logging.getLogger("endstop")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
_PAUSED_POLL_SECONDS = 0.5
_MOST_REDRAWS = 64


@dataclass(frozen=True)
class Retries:
    """How long a backend may go on failing."""

    max_retries: int  # failures in a row
    timeout: float  # the seconds for which a paused engine is waited for
    spare_replicas: int = 0  # each is tried at once, before any back-off


class BackOff:
    """One run of failures, from the first to the next success."""

    def __init__(self, retries: Retries) -> None:
        self._retries = retries
        self._failures = self._times_paused = 0
        self._paused_since: float | None = None

    async def wait_or_raise(self, error: EngineUnavailableError) -> None:
        if isinstance(error, EnginePausedError):
            self._failures, self._times_paused = 0, self._times_paused + 1
            pause = min(self._pause(self._times_paused), _PAUSED_POLL_SECONDS, self._left(error))
        else:
            self._failures += 1
            if self._failures > self._retries.spare_replicas + self._retries.max_retries:
                raise error
            pause = self._pause(self._failures, error.retry_after)
            _log.info("Trying again in %.1f s after: %s", pause, error)
        await asyncio.sleep(pause)

    def _pause(self, failures: int, at_least: float = 0) -> float:
        retries = failures - self._retries.spare_replicas
        pause = _FIRST_PAUSE_SECONDS * 2.0 ** min(retries - 1, 10) * random.uniform(0.5, 1)
        return min(_LONGEST_PAUSE_SECONDS, max(pause, at_least)) if retries > 0 else 0

    def _left(self, error: EnginePausedError) -> float:
        """The seconds for which the paused engine is still waited for."""
        self._paused_since = self._paused_since or time.monotonic()
        timeout = self._retries.timeout
        if (left := self._paused_since + timeout - time.monotonic()) <= 0:
            raise EngineUnavailableError(
                f"The engine stayed paused for {timeout:g} s. Resume it, or raise timeout. {error}"
            )
        return left


class Lease:
    """A sample's turn on one engine. For a plain `Backend`, that is one call of `generate`."""

    plans_legs = False  # whether legs end by design, and so at the same places in a replay
    verdicts: Sequence[Verdict] = ()  # of the pool that it is from
    rejected: Sequence[int] = ()  # the banned tokens that have come for the next position

    def __init__(self, backend: Backend, job: Job) -> None:
        self.backend, self.job = backend, job

    async def review(self) -> list[Verdict]:
        """A backend that is silent on a setting newer than the protocol does not know it."""
        verdicts = list(await self.backend.review(self.job))
        known = {*FIRST_RELEASE_SETTINGS, *(verdict.setting for verdict in verdicts)}
        given = self.job.sample.params.given().items()
        return verdicts + [unsupported(k) for k, v in given if not (k in known or is_neutral(k, v))]

    def run_leg(self, seed: int | None) -> AsyncGenerator[Chunk, None]:
        """Yield the next leg's tokens. The first leg of a plain backend has the job's seed."""
        return self.backend.generate(self.job)


class LeasingBackend(Backend, ABC):
    """A backend that hands out its own leases, and whose failures are retried."""

    retries: Retries

    @property
    def forced_modes(self) -> Sequence[str]:
        """With the plug-in. Raw logprobs come quicker as a prompt's."""
        return ("tempered", "processed") if self.replays_seeds else ()

    @abstractmethod
    def lease(self, job: Job) -> AbstractAsyncContextManager[Lease]:
        """Choose an engine for the job, and wait for room on it."""

    @abstractmethod
    async def sole_version(self) -> str | None:
        """The weight version of all its tokens so far, if that is certain."""

    async def review(self, job: Job) -> Iterable[Verdict]:
        async with self.lease(job) as lease:
            return await lease.review()

    def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        return continuation(self, job)


def lease_from(backend: Backend, job: Job) -> AbstractAsyncContextManager[Lease]:
    if isinstance(backend, LeasingBackend):
        return backend.lease(job)
    return nullcontext(Lease(backend, job))


async def continuation(
    backend: Backend, job: Job, planned: bool = False
) -> AsyncGenerator[Chunk, None]:
    """Yield verdicts and tokens, leg after leg, until the caller closes this at the end.

    `planned` says that the output so far ends where it would in a replay too.
    """
    sample, output = job.sample, list(job.sample.output_token_ids)
    seed = own_seed = sample.params.seed
    interrupted, back_off = bool(output) and not planned, None
    while True:
        # Most engines restart their noise with each request, so each leg needs a seed of its own.
        replays_seeds = backend.replays_seeds
        derives_seeds = sample.params.temperature > 0 and not replays_seeds
        if interrupted and derives_seeds and own_seed is not None:
            seed = resume_seed(own_seed, len(output))
        start = leg_start = len(output)
        rest = sample.after(output)
        rest = rest if seed == own_seed else rest.with_settings(seed=seed)
        # A seed that still replays must meet the same legs as it would with no failure.
        strict = job.strict or (seed is not None and seed == own_seed)
        if job.grammar and output:
            await job.grammar.catch_up(output)
        try:
            async with lease_from(backend, replace(job, sample=rest, strict=strict)) as lease:
                if replays_seeds and not backend.replays_seeds:
                    interrupted = bool(output)
                    continue  # it has just been found restarted without the plug-in
                verdicts = [*await lease.review(), *lease.verdicts]
                yield Chunk([], verdicts=verdicts, reseeded=seed != own_seed)
                while True:
                    leg_start, redraws, leg_seed = len(output), len(lease.rejected), seed
                    if derives_seeds and seed is not None and (leg_start or redraws):
                        # Changing this would change what users' stored seeds replay.
                        leg_seed = resume_seed(resume_seed(seed, leg_start), redraws)
                    async with aclosing(lease.run_leg(leg_seed)) as chunks:
                        async for chunk in chunks:
                            output += chunk.token_ids
                            yield chunk
                    if len(lease.rejected) > _MOST_REDRAWS:
                        raise EngineError(
                            f"{backend.name} keeps giving banned tokens, such as "
                            f"{lease.rejected[-1]}. Loosen the constraint, or use another backend."
                        )
                    is_stuck = (leg_start, redraws) == (len(output), len(lease.rejected))
                    back_off = back_off if is_stuck else None
                    if is_stuck or not lease.plans_legs:
                        break
                if not (interrupted := len(output) > start):
                    raise engine_fault(
                        f"{backend.name} ended a request without giving a token. Check its log, "
                        "and that max_model_len is not above its context length."
                    )
        except EngineUnavailableError as error:
            if not isinstance(backend, LeasingBackend):
                raise
            # A failure before a leg's first token loses nothing, so the seed still replays.
            if interrupted := len(output) > leg_start:
                back_off = None
            else:
                back_off = back_off or BackOff(backend.retries)
                await back_off.wait_or_raise(error)
