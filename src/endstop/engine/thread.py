"""Steps an engine in a thread of its own, and hands the results to event loops."""

import asyncio
import atexit
import contextlib
import os
import queue
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, InvalidStateError
from functools import partial

from endstop.contract.errors import EndstopError, EngineError
from endstop.contract.sample import Chunk
from endstop.engine.beam_searches import Outcome
from endstop.engine.engine import Engine
from endstop.engine.sequence import Sequence

_Inbox = asyncio.Queue[Chunk | EndstopError]


class EngineThread:
    """Runs an engine's steps, and takes commands from any thread between them."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._readers: dict[Sequence, tuple[asyncio.AbstractEventLoop, _Inbox]] = {}
        self._awaited: set[Future[None]] = set()
        self._failure: str | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="endstop-engine", daemon=True)
        self._thread.start()
        # A daemon thread that is inside torch when the interpreter exits aborts the process.
        atexit.register(self.close)

    async def generate(self, sequence: Sequence) -> AsyncGenerator[Chunk, None]:
        """Yield the sequence's tokens. The engine ends it by itself, or when this is closed."""
        inbox: _Inbox = asyncio.Queue()
        self._readers[sequence] = asyncio.get_running_loop(), inbox
        try:
            self.check_running()
            self._commands.put(partial(self.engine.add, sequence))
            while isinstance(outcome := await inbox.get(), Chunk):
                yield outcome
                if outcome.finished:
                    return
            raise outcome
        finally:
            del self._readers[sequence]
            self._commands.put(partial(self.engine.remove, sequence))

    async def between_steps(self, work: Callable[[], None]) -> None:
        done: Future[None] = Future()

        def command() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    work()
                    done.set_result(None)
                except Exception as error:
                    done.set_exception(error)

        self._awaited.add(done)
        try:
            self.check_running()
            self._commands.put(command)
            await asyncio.wrap_future(done)
        finally:
            self._awaited.discard(done)

    def stop(self) -> None:
        """Ask the thread to end after its step. Safe in a finalizer."""
        atexit.unregister(self.close)
        self._commands.put(None)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def check_running(self) -> None:
        if self._pid != os.getpid():
            raise EngineError("A forked child has no engine thread. Start the child with 'spawn'.")
        if self._failure:
            raise EngineError(self._failure)

    def _serve(self) -> None:
        try:
            while self._obey_commands():
                self._deliver(self.engine.step())
            self._failure = "The engine is closed."
        except Exception as error:
            self._failure = f"The engine stopped: {type(error).__name__}: {error}"
        self._deliver([(sequence, EngineError(self._failure)) for sequence in list(self._readers)])
        for done in list(self._awaited):
            with contextlib.suppress(InvalidStateError):  # it has ended already
                done.set_exception(EngineError(self._failure))

    def _obey_commands(self) -> bool:
        """Wait until there is work. Returns false when told to stop."""
        while not (self.engine.scheduler.has_work and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _deliver(self, outcomes: list[Outcome]) -> None:
        by_loop = defaultdict(list)
        for sequence, outcome in outcomes:
            if reader := self._readers.get(sequence):
                by_loop[reader[0]].append((reader[1], outcome))
        for loop, mail in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_post, mail)


def _post(mail: list[tuple[_Inbox, Chunk | EndstopError]]) -> None:
    for inbox, outcome in mail:
        inbox.put_nowait(outcome)
