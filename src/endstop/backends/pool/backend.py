"""`Pool`: fail-over and weight updates across replicas."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing

from endstop.backends.outside.backend import pause_or_raise
from endstop.backends.pool.replica import Replica, Update
from endstop.backends.pool.routing import Router
from endstop.backends.protocol import Backend, Job, Weights
from endstop.contract.errors import EndstopError, EngineUnavailableError
from endstop.contract.sample import Chunk
from endstop.contract.support import Verdict

_log = logging.getLogger("endstop")


class Pool:
    """The replicas must serve one model alike, and leave the retrying to the pool."""

    replays_seeds = False

    def __init__(self, backends: Sequence[Backend], max_retries: int) -> None:
        self.name = backends[0].name
        self._replicas = list(map(Replica, backends))
        self._max_retries = max_retries
        self._router = Router()
        self._update: Update | None = None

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
        up, earlier = await self._up(), self._update
        update = self._update = Update(weights, version)
        outcomes = await asyncio.gather(*(each.take(update) for each in up), return_exceptions=True)
        errors = dict(zip(up, outcomes, strict=True))
        if not any(replica.update is update for replica in self._replicas):
            self._update = earlier
            raise next(filter(None, outcomes))
        for replica in self._replicas:
            if replica.is_up and replica.update is not update:
                replica.leave_out(errors.get(replica) or "it missed a weight update")

    async def _route(self, job: Job) -> Replica:
        return self._router.choose(job.sample.prompt_token_ids, await self._up())

    async def _up(self) -> list[Replica]:
        """Tries those that are down again, and waits for that if none is up."""
        has_any = any(replica.is_up for replica in self._replicas)
        for replica in self._replicas:
            is_due = not replica.is_up and not (has_any and replica.has_just_failed)
            if is_due and (replica.revival is None or replica.revival.done()):
                replica.revival = asyncio.create_task(self._try_to_revive(replica))
        revivals = {replica.revival for replica in self._replicas if replica.revival}
        while not (up := [replica for replica in self._replicas if replica.is_up]):
            if not revivals:
                raise EngineUnavailableError(
                    f"None of the {len(self._replicas)} replicas is up. "
                    f"The first: {self._replicas[0].why_down}"
                )
            _, revivals = await asyncio.wait(revivals, return_when=asyncio.FIRST_COMPLETED)
        return up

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
        await replica.connect()
        while self._update and replica.update is not self._update:
            await replica.take(self._update)
        replica.is_up = True
