"""`SharedWork`: one request to the engine, on behalf of all the samples that need it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, TypeVar

_T = TypeVar("_T")


class SharedWork:
    """Tasks by key. A sample that is aborted while it waits for one does not cancel it."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Future[Any]] = {}

    def begin(self, key: Hashable, work: Callable[[], Awaitable[_T]]) -> "asyncio.Future[_T]":
        """Start the work, unless it is under way."""
        if key not in self._tasks or self._tasks[key].done():
            self._tasks[key] = asyncio.ensure_future(work())
            self._tasks[key].add_done_callback(partial(self._forget, key))
        return self._tasks[key]

    async def join(self, key: Hashable, work: Callable[[], Awaitable[_T]]) -> _T:
        return await asyncio.shield(self.begin(key, work))

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _forget(self, key: Hashable, task: "asyncio.Future[Any]") -> None:
        if self._tasks.get(key) is task:
            del self._tasks[key]
        if not task.cancelled():
            task.exception()  # or asyncio logs it, if nobody waited
