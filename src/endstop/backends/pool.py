"""Several servers of one engine, as one backend."""

import asyncio
import hashlib
import logging
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from endstop.backends.outside.backend import pause_or_raise
from endstop.backends.protocol import Backend, Job, Weights, updatable
from endstop.contract.errors import EndstopError, EngineUnavailableError
from endstop.contract.sample import Chunk
from endstop.contract.support import Verdict

_log = logging.getLogger("endstop")
SECONDS_BETWEEN_CHECKS = 2.0
_REMEMBERED_PROMPTS = 1 << 16


@dataclass(eq=False)
class _Replica:
    backend: Backend
    is_up: bool = False
    load: int = 0
    last_given: float = 0.0
    checked: float = 0.0
    check: "asyncio.Task[None] | None" = None


class _Affinity:
    """Where earlier prompts went. A later turn begins with an earlier turn's prompt."""

    def __init__(self) -> None:
        self._homes: OrderedDict[tuple[int, bytes], _Replica] = OrderedDict()
        self._lengths: Counter[int] = Counter()

    def find(self, prompt: list[int]) -> _Replica | None:
        packed, digest, done, home = array("i", prompt), hashlib.blake2b(digest_size=8), 0, None
        for length in sorted(each for each in self._lengths if each <= len(prompt)):
            digest.update(packed[done:length])
            home, done = self._homes.get((length, digest.digest()), home), length
        return home

    def remember(self, prompt: list[int], home: _Replica) -> None:
        key = len(prompt), hashlib.blake2b(array("i", prompt), digest_size=8).digest()
        self._lengths[len(prompt)] += self._homes.pop(key, None) is None
        self._homes[key] = home
        if len(self._homes) > _REMEMBERED_PROMPTS:
            self._lengths[self._homes.popitem(last=False)[0][0]] -= 1


class Pool:
    """The replicas must serve one model alike, and leave the retrying to the pool."""

    replays_seeds = False

    def __init__(self, backends: Sequence[Backend], max_retries: int) -> None:
        self.name = backends[0].name
        self._replicas = list(map(_Replica, backends))
        self._max_retries = max_retries
        self._affinity = _Affinity()
        self._update: tuple[Weights, str] | None = None

    async def start(self) -> None:
        outcomes = await asyncio.gather(*map(self._revive, self._replicas), return_exceptions=True)
        errors = [each for each in outcomes if each is not None]
        for error in errors:
            # One that is down may come up later. One that serves another model may not.
            if not isinstance(error, EngineUnavailableError) or len(errors) == len(outcomes):
                raise error
            _log.warning("Starting without a replica: %s", error)
        self.context_length = min(r.backend.context_length for r in self._replicas if r.is_up)

    async def close(self) -> None:
        for replica in self._replicas:
            if replica.check:
                replica.check.cancel()
            await replica.backend.close()

    async def review(self, job: Job) -> Iterable[Verdict]:
        failures = 0
        while True:
            replica = None
            try:
                replica = await self._route(job)
                return await replica.backend.review(job)
            except EngineUnavailableError as error:
                await self._after_failure(replica, error, failures := failures + 1)

    async def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        failures = 0
        while True:
            replica, has_tokens = None, False
            try:
                replica = await self._route(job)
                replica.load += 1
                async with aclosing(replica.backend.generate(job)) as chunks:
                    async for chunk in chunks:
                        has_tokens = has_tokens or bool(chunk.token_ids)
                        yield chunk
                return
            except EngineUnavailableError as error:
                await self._after_failure(replica, error, failures := failures + 1)
                if has_tokens:
                    return  # the driver resumes from there, and is routed anew
            finally:
                if replica:
                    replica.load -= 1

    async def update_weights(self, weights: Weights, version: str) -> None:
        """A replica that is down gets them before it serves again."""
        up = [replica for replica in self._replicas if replica.is_up]
        updates = [updatable(replica.backend).update_weights(weights, version) for replica in up]
        outcomes = await asyncio.gather(*updates, return_exceptions=True)
        updated = [replica for replica, error in zip(up, outcomes, strict=True) if error is None]
        if not updated:
            raise next(filter(None, outcomes), EngineUnavailableError("No replica is up."))
        self._update = weights, version
        for replica in self._replicas:
            replica.is_up = replica in updated

    async def _route(self, job: Job) -> _Replica:
        now, prompt = time.monotonic(), job.sample.prompt_token_ids
        has_any = any(replica.is_up for replica in self._replicas)
        for replica in self._replicas:
            is_due = not has_any or now - replica.checked > SECONDS_BETWEEN_CHECKS
            if not replica.is_up and is_due and (replica.check is None or replica.check.done()):
                replica.check = asyncio.create_task(self._check(replica))
        if not has_any:
            await asyncio.wait([replica.check for replica in self._replicas if replica.check])
        if not (up := [replica for replica in self._replicas if replica.is_up]):
            raise EngineUnavailableError(
                f"None of the {len(self._replicas)} replicas can be reached."
            )
        home = self._affinity.find(prompt)
        if home is None or not home.is_up:
            home = min(up, key=lambda replica: (replica.load, replica.last_given))
            home.last_given = now
        self._affinity.remember(prompt, home)
        return home

    async def _after_failure(
        self, replica: _Replica | None, error: EngineUnavailableError, failures: int
    ) -> None:
        # An error status means that it is up, and perhaps that this request is at fault.
        if replica and error.status in (None, 429, 502, 503, 504):
            replica.is_up, replica.checked = False, time.monotonic()
        others = len(self._replicas) - 1
        if failures > others:
            await pause_or_raise(error, failures - others, self._max_retries)

    async def _check(self, replica: _Replica) -> None:
        try:
            await self._revive(replica)
        except EndstopError as error:
            _log.info("A replica is still down: %s", error)
        replica.checked = time.monotonic()

    async def _revive(self, replica: _Replica) -> None:
        await replica.backend.start()
        applied = None
        while self._update is not applied and (applied := self._update):  # it may have restarted
            await updatable(replica.backend).update_weights(*applied)
        replica.is_up = True
