"""`WeightKeeper`: loads an outside engine's weights, and knows which of them make each token."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from endstop.backends.expected import FIRST_VERSION, Expected, HeldWeights, Restart, Update
from endstop.backends.outside.connection import Connection
from endstop.backends.protocol import Job
from endstop.contract.errors import EngineError, EngineUnavailableError, engine_fault
from endstop.contract.support import Support

_QUIET_SECONDS, _MOST_QUIET_CHECKS = 0.1, 10


class WeightKeeper:
    """Its owner lets one method run at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.held = HeldWeights(connection.description, Expected())
        # For tokens that the engine does not label. Known only while we alone update it.
        self.assumed_version: str | None = None
        self.why_broken: str | None = None  # after a load that failed and could not be undone
        self._owes_a_resume = False
        self.is_surprised = False  # a reply had a version that we did not know of
        self.open_streams = self.chunks_read = 0
        self.unclear_updates = 0  # those at which no line could be drawn in the open streams
        # After a declared update: what an engine that could not be told of it still reports.
        self._stale_version: str | None = None
        self._cache_salt: str | None = None

    def believed(self, reported: str | None) -> str | None:
        return None if reported == self._stale_version else reported

    def salted(self, job: Job) -> Job:
        """The job, kept from the prefix cache of the weights before a declared update."""
        if self._cache_salt is None:
            return job
        salt = self._cache_salt + (job.sample.params.cache_salt or "")
        return replace(job, sample=job.sample.with_settings(cache_salt=salt))

    def note_surprise(self) -> None:
        self.assumed_version, self.is_surprised = None, True

    async def observe(self, restart: Restart) -> None:
        held, before, self.is_surprised = self.held, self.held.version, False
        held.observe(self.believed(await self._connection.weight_version()), restart)
        if restart is Restart.CERTAIN or held.version not in (before, None):
            self.why_broken = None
        self.assumed_version = held.version if held.update and not self.why_broken else None

    async def catch_up(self) -> None:
        """Give the engine our last update, if it has lost or missed that."""
        if update := self.held.missing_update():
            await self.load(update)
        if self.why_broken:
            raise engine_fault(self.why_broken)
        if self._owes_a_resume:
            await self._resume()

    async def _declare(self, update: Update) -> None:
        """An engine that reports the version shows a restart by going back to its first one."""
        connection, is_told, is_cleared = self._connection, False, False
        with suppress(EngineError):
            is_told = await connection.set_weight_version(update.version)
        with suppress(EngineError):
            is_cleared = await connection.clear_prefix_cache()
        reported = await connection.weight_version()
        is_current = is_told or reported == update.version
        self._stale_version = None if is_current else reported or FIRST_VERSION
        # With neither a salt nor a cleared cache, each sample then says that it is approximate.
        takes_salts = connection.dialect.settings["cache_salt"].support is Support.NATIVE
        self._cache_salt = update.cache_salt if takes_salts or not is_cleared else None
        self.held.was_declared(update, self.believed(reported))
        self.assumed_version, self.why_broken = update.version, None

    async def load(self, update: Update) -> None:
        if update.weights is None:
            await self._declare(update)
            return
        connection = self._connection
        try:
            await connection.pause()
        except EngineUnavailableError:
            self._owes_a_resume = True  # the request may still reach it
            raise
        self._owes_a_resume = True
        if not await self._streams_fall_quiet():
            self.unclear_updates += 1
        try:
            await connection.load_weights(str(update.weights), update.version)
        except EngineError as error:
            await self._after_failure(error)
            raise
        self.held.took(update)
        self.assumed_version, self.why_broken = update.version, None
        self._stale_version = self._cache_salt = None
        await self._resume()

    async def _resume(self) -> None:
        await self._connection.resume()
        self._owes_a_resume = False

    async def _streams_fall_quiet(self) -> bool:
        """The old weights' last tokens must be read before the new version is assumed."""
        for _ in range(_MOST_QUIET_CHECKS):
            if not self.open_streams:
                return True
            before = self.chunks_read
            await asyncio.sleep(_QUIET_SECONDS)
            if self.chunks_read == before:
                return True
        return False

    async def _after_failure(self, error: EngineError) -> None:
        """A load that fails part-way leaves mixed weights, or none, so the old ones are loaded."""
        connection = self._connection
        is_whole = connection.left_weights_alone(error) and not self.why_broken
        is_lost = isinstance(error, EngineUnavailableError) and error.is_lost
        if is_whole or (not is_lost and await self._roll_back()):
            self.why_broken = None
            await self._resume()
            return
        self.assumed_version = None
        self.why_broken = (
            f"{connection.description} has no whole weights, and is left paused, since an update "
            f"failed and could not be undone. Restart it, or update it again. {error}"
        )
        await connection.give_up_requests()

    async def _roll_back(self) -> bool:
        held = self.held
        if held.update and held.update.is_intact:
            folder: str | None = str(held.update.weights)
        else:
            is_first = not held.update and held.version in (FIRST_VERSION, None)
            folder = self._connection.first_folder if is_first else None
        if folder is None:
            return False
        version = held.update.version if held.update else FIRST_VERSION
        # Twice, since uvicorn closes the connection of the failed load just after its answer.
        for _ in range(2):
            with suppress(EngineError):
                await self._connection.load_weights(folder, version)
                return True
        return False
