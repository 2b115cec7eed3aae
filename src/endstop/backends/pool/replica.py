"""One server of a pool: whether it is up, and which weights it has."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from endstop.backends.expected import Expected, HeldWeights, Restart, Update
from endstop.backends.outside.backend import OutsideBackend
from endstop.backends.protocol import Backend, Checkable, Operable, operable, updatable
from endstop.contract.errors import EngineError, EngineUnavailableError

_log = logging.getLogger("endstop")
SECONDS_BETWEEN_CHECKS = 2.0


class Replica:
    """One server of a pool, with its load and its health."""

    def __init__(self, backend: Backend, expected: Expected | None = None) -> None:
        self.backend, expected = backend, expected or Expected()
        # An outside engine proves itself. For another package's backend, `connect` does that.
        self._outside = backend if isinstance(backend, OutsideBackend) else None
        self.held = self._outside.weights.held if self._outside else HeldWeights("It", expected)
        self.held.expected = expected
        self.is_up = False
        self.load = 0
        self.last_given = self.last_failed = -math.inf
        self.why_down = ""
        self.revival: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def has_just_failed(self) -> bool:
        return time.monotonic() - self.last_failed < SECONDS_BETWEEN_CHECKS

    @property
    def has_plugin(self) -> bool:
        return self._outside is not None and self._outside.replays_seeds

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

    async def connect(self) -> None:
        """It may have restarted since it was last up, and so lost its weights."""
        with self.in_use() as backend:
            await backend.start()
            if self._outside is None and self.held.expected.update:
                version = await backend.weight_version() if isinstance(backend, Checkable) else None
                self.held.observe(version, Restart.POSSIBLE if version else Restart.CERTAIN)
            while update := self.held.missing_update():
                await self.take(update)

    async def take(self, update: Update) -> None:
        with self.in_use() as backend:
            if self._outside:
                await self._outside.take(update)
                return
            if update.weights is None:
                await operable(backend).declare_update(update.version)
            else:
                await updatable(backend).update_weights(update.weights, update.version)
            self.held.took(update)

    async def answers(self) -> bool:
        """One that is down is given only a moment, since a frozen one would hold up the rest."""
        try:
            if not self.is_up and isinstance(self.backend, Operable):
                async with asyncio.timeout(SECONDS_BETWEEN_CHECKS):
                    await self.backend.check_ready(thoroughly=False)
        except (EngineError, TimeoutError):
            return False
        return True

    async def is_serving(self) -> bool:
        """After it has refused a request: whether it serves others."""
        with self.in_use():
            return self._outside is None or await self._outside.is_serving()

    def leave_out(self, cause: object) -> None:
        _log.log(logging.WARNING if self.is_up else logging.INFO, "A replica is down: %s", cause)
        self.is_up, self.last_failed, self.why_down = False, time.monotonic(), str(cause)

    def note_failure(self, error: EngineUnavailableError) -> None:
        self.last_failed = time.monotonic()
        if error.is_lost:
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
