"""The threads behind `LLM`: one for its event loop, and one for its callers' callbacks."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from endstop.contract.errors import EngineError

_T = TypeVar("_T")
_BEFORE_THE_FORK = "This call belongs to the parent process. Make it again after the fork."


class LoopThread:
    """An event loop of our own, so that `LLM` works inside another, as in a notebook."""

    def __init__(self) -> None:
        self._loop, self._pid, self._stopped = asyncio.new_event_loop(), os.getpid(), False
        self._callbacks = ThreadPoolExecutor(1, "endstop-callbacks")
        self._thread = threading.Thread(target=self._serve, name="endstop-loop", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, where the thread does not exist."""
        return self._pid != os.getpid()

    def submit(self, coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
        return _Submitted(self, self._start(coroutine))

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        if threading.current_thread() is self._thread and not self._stopped:
            coroutine.close()
            raise EngineError("An LLM cannot be waited for on its own thread. Use submit there.")
        future = self._start(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C, this aborts the requests

    def call_back(self, callback: Callable[[], object]) -> None:
        """Not on the loop, where a callback that is slow or uses the LLM would stop every call."""
        if threading.current_thread() is self._thread:
            with suppress(RuntimeError):  # the LLM has closed, or Python is exiting
                self._callbacks.submit(callback)
                return
        callback()

    def shut_down(self, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Close, and end the threads. Waits, unless one of Endstop's threads is the caller."""
        self._stopped = True
        if self.is_inherited:
            return
        closed = asyncio.run_coroutine_threadsafe(close(), self._loop)
        closed.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        if not threading.current_thread().name.startswith("endstop-"):
            closed.result()
            self._callbacks.shutdown()

    def _start(self, coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
        if self._stopped or self.is_inherited:
            coroutine.close()
            closed = "This LLM is closed. Make a new one."
            raise EngineError(closed if self._stopped else _BEFORE_THE_FORK)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _serve(self) -> None:
        self._loop.run_forever()
        if pending := asyncio.all_tasks(self._loop):  # callers that are being handed their results
            self._loop.run_until_complete(asyncio.wait(pending, timeout=5))
        self._loop.close()
        self._callbacks.shutdown(wait=False)


class _Submitted(Future[_T]):
    """The future of a call on the loop, whose callbacks run off it."""

    def __init__(self, thread: LoopThread, running: Future[_T]) -> None:
        super().__init__()
        self._thread = thread
        super().add_done_callback(lambda _: thread.is_inherited or running.cancel())
        running.add_done_callback(self._follow)

    def add_done_callback(self, fn: Callable[[Future[_T]], object]) -> None:
        # Added again once done, it runs at once, and `Future` logs what it raises.
        run = partial(super().add_done_callback, fn)
        super().add_done_callback(lambda _: self._thread.call_back(run))

    def result(self, timeout: float | None = None) -> _T:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _check_process(self) -> None:
        if self._thread.is_inherited and not self.done():
            raise EngineError(_BEFORE_THE_FORK)

    def _follow(self, running: Future[_T]) -> None:
        if running.cancelled():
            self.cancel()
        if self.set_running_or_notify_cancel():
            if error := running.exception():
                self.set_exception(error)
            else:
                self.set_result(running.result())
