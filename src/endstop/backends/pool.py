"""Several servers of one engine, as one backend."""

import asyncio
import hashlib
import logging
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing

from endstop.backends.outside.backend import pause_or_raise
from endstop.backends.protocol import Backend, Job, Weights, updatable
from endstop.backends.replica import Replica
from endstop.contract.errors import EndstopError, EngineUnavailableError
from endstop.contract.sample import Chunk
from endstop.contract.support import Verdict

_log = logging.getLogger("endstop")
_REMEMBERED_PROMPTS = 1 << 16
_MISSED_AN_UPDATE = EngineUnavailableError("it missed a weight update.")


class _Affinity:
    """Where earlier prompts went. A later turn begins with an earlier turn's prompt."""

    def __init__(self) -> None:
        self._homes: OrderedDict[tuple[int, bytes], Replica] = OrderedDict()
        self._lengths: Counter[int] = Counter()

    def find(self, prompt: list[int]) -> Replica | None:
        packed, digest, done, home = array("i", prompt), hashlib.blake2b(digest_size=8), 0, None
        for length in sorted(each for each in self._lengths if each <= len(prompt)):
            digest.update(packed[done:length])
            home, done = self._homes.get((length, digest.digest()), home), length
        return home

    def remember(self, prompt: list[int], home: Replica) -> None:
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
        self._replicas = list(map(Replica, backends))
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
            await replica.close()

    async def review(self, job: Job) -> Iterable[Verdict]:
        failures = 0
        while True:
            replica = None
            try:
                replica = await self._route(job)
                with replica.in_use() as backend:
                    return await backend.review(job)
            except EngineUnavailableError as error:
                await self._after_failure(replica, error, failures := failures + 1)

    async def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        failures = 0
        while True:
            replica, has_tokens = None, False
            try:
                replica = await self._route(job)
                with replica.in_use() as backend:
                    async with aclosing(backend.generate(job)) as chunks:
                        async for chunk in chunks:
                            has_tokens = has_tokens or bool(chunk.token_ids)
                            yield chunk
                return
            except EngineUnavailableError as error:
                await self._after_failure(replica, error, failures := failures + 1)
                if has_tokens:
                    return  # the driver resumes from there, and is routed anew

    async def update_weights(self, weights: Weights, version: str) -> None:
        """A replica that is down gets them before it serves again."""
        up = [replica for replica in self._replicas if replica.is_up]
        updates = [_update(replica, weights, version) for replica in up]
        errors = dict(zip(up, await asyncio.gather(*updates, return_exceptions=True), strict=True))
        if all(errors.values()):
            raise next(filter(None, errors.values()), EngineUnavailableError("No replica is up."))
        self._update = weights, version
        for replica in self._replicas:  # one that came back meanwhile has the old weights
            if replica.is_up and (error := errors.get(replica, _MISSED_AN_UPDATE)):
                replica.leave_out(error)

    async def _route(self, job: Job) -> Replica:
        prompt, has_any = job.sample.prompt_token_ids, any(each.is_up for each in self._replicas)
        for replica in self._replicas:
            is_due = not replica.is_up and (replica.is_due_a_revival or not has_any)
            if is_due and (replica.revival is None or replica.revival.done()):
                replica.revival = asyncio.create_task(self._try_to_revive(replica))
        revivals = {each.revival for each in self._replicas if each.revival}
        while revivals and not any(each.is_up for each in self._replicas):
            _, revivals = await asyncio.wait(revivals, return_when=asyncio.FIRST_COMPLETED)
        if not (up := [replica for replica in self._replicas if replica.is_up]):
            raise EngineUnavailableError(
                f"None of the {len(self._replicas)} replicas can be reached."
            )
        home = self._affinity.find(prompt)
        if home is None or not home.is_up:
            home = min(up, key=lambda replica: (replica.load, replica.last_given))
            home.last_given = time.monotonic()
        self._affinity.remember(prompt, home)
        return home

    async def _after_failure(
        self, replica: Replica | None, error: EngineUnavailableError, failures: int
    ) -> None:
        if replica:
            replica.note_failure(error)
        others = len(self._replicas) - 1
        if failures > others:
            await pause_or_raise(error, failures - others, self._max_retries)

    async def _try_to_revive(self, replica: Replica) -> None:
        try:
            await self._revive(replica)
        except EndstopError as error:
            replica.leave_out(error)

    async def _revive(self, replica: Replica) -> None:
        with replica.in_use() as backend:
            await backend.start()
        applied = None
        while self._update is not applied and (applied := self._update):  # it may have restarted
            await _update(replica, *applied)
        replica.is_up = True


async def _update(replica: Replica, weights: Weights, version: str) -> None:
    with replica.in_use() as backend:
        await updatable(backend).update_weights(weights, version)
