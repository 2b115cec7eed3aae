"""`Pool`: fail-over and weight updates across replicas."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from endstop.backends.continuation import Lease, LeasingBackend, Retries, lease_from
from endstop.backends.pool.replica import Replica, Update
from endstop.backends.pool.routing import Router
from endstop.backends.protocol import Backend, Job, Weights
from endstop.contract.errors import EndstopError, EngineUnavailableError

_log = logging.getLogger("endstop")


class Pool(LeasingBackend):
    """Several servers of one model as one backend. Each lease goes to a replica that is up."""

    replays_seeds = False

    def __init__(self, backends: Sequence[Backend], max_retries: int) -> None:
        self.name = backends[0].name
        self._replicas = list(map(Replica, backends))
        self.retries = Retries(max_retries, spare_replicas=len(backends) - 1)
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

    @asynccontextmanager
    async def lease(self, job: Job) -> AsyncIterator[Lease]:
        replica = self._router.choose(job.sample.model_input, await self._up())
        try:
            with replica.in_use() as backend:
                async with lease_from(backend, job) as lease:
                    yield lease
        except EngineUnavailableError as error:
            replica.note_failure(error)
            raise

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
