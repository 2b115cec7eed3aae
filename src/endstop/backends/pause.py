"""`Pause`: takes every sample off the engine for a while, and keeps its tokens.

The engine is not asked to pause. So this works on every backend and behind a router, and a trainer
finds the engine idle when it pushes weights to it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Pause:
    """Samples generate in turns. A pause ends each turn, and no new one begins until its end."""

    def __init__(self) -> None:
        self.is_on = self.has_been_used = False
        self.version_before: str | None = None  # of the tokens so far that have no label
        self._turns: dict[asyncio.Timeout, asyncio.Future[None]] = {}  # with the end of each
        self._waiting: set[asyncio.Future[None]] = set()

    async def begin(self) -> None:
        """Returns once no sample is on the engine."""
        if not self.is_on:
            self.is_on, self.has_been_used, self.version_before = True, True, None
        for turn in self._turns:
            if not turn.expired():
                turn.reschedule(0)
        if self._turns:
            await asyncio.wait(self._turns.values())

    def end(self) -> None:
        self.is_on = False
        for waiter in self._waiting:
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self) -> None:
        while self.is_on:
            self._waiting.add(waiter := asyncio.get_running_loop().create_future())
            try:
                await waiter
            finally:
                self._waiting.remove(waiter)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[asyncio.Timeout]:
        """A pause leaves the block wherever it is, and the turn has then `expired`."""
        await self.wait()
        turn = asyncio.timeout(None)
        self._turns[turn] = asyncio.get_running_loop().create_future()
        try:
            async with turn:
                yield turn
        except TimeoutError:
            if not turn.expired():
                raise
        finally:
            self._turns.pop(turn).set_result(None)
