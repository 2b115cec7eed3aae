"""One server of a pool, and whether it is up."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from endstop.backends.protocol import Backend, Checkable
from endstop.contract.errors import EngineUnavailableError

_log = logging.getLogger("endstop")
SECONDS_BETWEEN_CHECKS = 2.0


class Replica:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.is_up = False
        self.load = 0
        self.last_given = 0.0
        self.revival: asyncio.Task[None] | None = None
        self._last_failed = 0.0
        self._watcher: asyncio.Task[None] | None = None

    @property
    def is_due_a_revival(self) -> bool:
        return time.monotonic() - self._last_failed > SECONDS_BETWEEN_CHECKS

    @contextmanager
    def in_use(self) -> Iterator[Backend]:
        """Counts as load. While there is any, health checks fail what waits on a frozen server."""
        if (not self._watcher or self._watcher.done()) and isinstance(self.backend, Checkable):
            self._watcher = asyncio.create_task(self._watch(self.backend))
        self.load += 1
        try:
            yield self.backend
        finally:
            self.load -= 1

    def leave_out(self, cause: BaseException) -> None:
        _log.log(logging.WARNING if self.is_up else logging.INFO, "A replica is down: %s", cause)
        self.is_up, self._last_failed = False, time.monotonic()

    def note_failure(self, error: EngineUnavailableError) -> None:
        # Another status means that it is up, and perhaps that the request is at fault.
        if error.status in (None, 429, 502, 503, 504):
            self.leave_out(error)

    async def close(self) -> None:
        for task in filter(None, (self.revival, self._watcher)):
            task.cancel()
        await self.backend.close()

    async def _watch(self, backend: Checkable) -> None:
        await asyncio.sleep(SECONDS_BETWEEN_CHECKS)
        while self.load:
            try:
                await backend.check_health()
            except EngineUnavailableError as error:
                self.leave_out(error)
            await asyncio.sleep(SECONDS_BETWEEN_CHECKS)
