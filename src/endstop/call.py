"""The samples of one call, running at once, and the stream of their deltas."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Self

from endstop.backends.completion_builder import CompletionBuilder
from endstop.backends.driver import Driver
from endstop.contract.completion import Completion, Delta
from endstop.contract.errors import EndstopError
from endstop.off_loop import size_of

Result = Completion | EndstopError
# For each request, its samples' builders, or its error in the place of each.
Builders = AsyncIterator[Iterable[CompletionBuilder | EndstopError]]

# Starting a sample copies and encodes its prompt and settings. In `size_of`'s units:
_SIZE_OF_A_START, _SIZE_OF_A_TURN = 1 << 10, 1 << 15


class Call:
    """Runs samples through the driver. `abort` ends them all and keeps their tokens."""

    def __init__(self, driver: Driver, streamed: bool, keeps_tokens: bool = False) -> None:
        """With `keeps_tokens`, an outside engine streams, or an abort would lose its reply."""
        self.deltas: deque[Delta] = deque()  # what a stream has yet to yield
        # Those who wait for one. An `asyncio.Event` would take three more calls for each token.
        self.readers: list[asyncio.Future[None]] = []
        self.first_error: EndstopError | None = None
        self._driver = driver
        self._streamed, self._keeps_tokens = streamed, keeps_tokens
        self._aborted = False
        self._running: set[asyncio.Task[object]] = set()

    async def run(self, requests: Builders) -> list[Result]:
        """Start a few samples in each turn of the event loop, so that other calls go on."""
        tasks: list[asyncio.Task[Result]] = []
        started = 0
        try:
            async for builders in requests:
                size = 0
                for builder in builders:
                    if tasks:  # the first starts at once, whatever its size
                        size = size or _SIZE_OF_A_START + _size_of_sample(builder)
                        started += size
                    if started >= _SIZE_OF_A_TURN:
                        started = 0
                        await asyncio.sleep(0)
                    tasks.append(asyncio.create_task(self._run(builder)))
        except BaseException:
            for task in tasks:
                task.cancel()
            raise
        return await asyncio.gather(*tasks)

    async def _run(self, builder: CompletionBuilder | EndstopError) -> Result:
        if isinstance(builder, EndstopError):
            return self._failed(builder)
        task = asyncio.current_task()
        assert task is not None
        self._running.add(task)
        try:
            sink = self._put if self._streamed else None
            return await self._driver.run(builder, sink, lambda: self._aborted, self._keeps_tokens)
        except EndstopError as error:
            return self._failed(error)
        finally:
            self._running.discard(task)

    def abort(self) -> None:
        if not self._aborted:
            self._aborted = True
            for task in self._running:
                task.cancel()

    def wake_readers(self, _: object = None) -> None:
        while self.readers:
            if not (reader := self.readers.pop()).done():
                reader.set_result(None)

    def _put(self, delta: Delta) -> None:
        self.deltas.append(delta)
        self.wake_readers()

    def _failed(self, error: EndstopError) -> EndstopError:
        self.first_error = self.first_error or error
        return error


def _size_of_sample(builder: CompletionBuilder | EndstopError) -> int:
    if isinstance(builder, EndstopError):
        return 0
    sample = builder.sample
    return size_of(sample.prompt_token_ids, sample.params.given(), most=_SIZE_OF_A_TURN)


class AsyncStream:
    """Yields `Delta`s as they come. Dropping or closing it aborts what is still running.

    If a sample fails, the others finish and then its error is raised.
    """

    def __init__(self, call: Call, run: Callable[[], Awaitable[list[Result]]]) -> None:
        self._call = call
        self._run = run
        self._task: asyncio.Future[list[Result]] | None = None

    def abort(self) -> None:
        """End every sample now. The deltas that remain include each one's `abort` completion."""
        self._call.abort()

    async def aclose(self) -> list[Completion]:
        """Abort what is still running, and return each sample's completion."""
        self.abort()
        return [each for each in await self._started() if isinstance(each, Completion)]

    def take_ready(self) -> list[Delta]:
        """The deltas that have arrived, without waiting for more."""
        ready = [*self._call.deltas]
        self._call.deltas.clear()
        return ready

    def news(self) -> "asyncio.Future[None] | None":
        """What to await when no delta is ready. At the end it is `None`, or a sample's error."""
        task = self._task or self._started()
        if task.done():
            task.result()
            if self._call.first_error:
                raise self._call.first_error
            return None
        self._call.readers.append(reader := task.get_loop().create_future())
        return reader

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        call = self._call
        while not call.deltas:
            if (news := self.news()) is None:
                raise StopAsyncIteration
            await news
        return call.deltas.popleft()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if self._task is not None and not self._task.done():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._task.get_loop().call_soon_threadsafe(self._call.abort)

    def _started(self) -> "asyncio.Future[list[Result]]":
        if self._task is None:
            self._task = asyncio.ensure_future(self._run())
            self._task.add_done_callback(self._call.wake_readers)
        return self._task
