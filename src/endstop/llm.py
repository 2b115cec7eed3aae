"""`LLM`: `AsyncLLM` without the awaiting."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self, TypeVar, overload

from endstop.async_llm import AsyncLLM, ModelLike, WeightsLike
from endstop.backends.protocol import Backend
from endstop.call import AsyncStream, Result
from endstop.config import load_config
from endstop.contract.completion import Completion, Delta
from endstop.contract.errors import EngineError
from endstop.contract.params import ParamsLike
from endstop.contract.request import Prompts

_T = TypeVar("_T")


class _LoopThread:
    """An event loop of our own, so that `LLM` works inside another, as in a notebook."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopped = False
        threading.Thread(target=self._serve, name="endstop-loop", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
        if self._stopped:
            coroutine.close()
            raise EngineError("This LLM is closed. Make a new one.")
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C, this aborts the requests

    def shut_down(self, llm: AsyncLLM) -> None:
        """Close the LLM and end the thread. Waits, unless the loop's own thread is the caller."""
        self._stopped = True
        closed = asyncio.run_coroutine_threadsafe(llm.close(), self.loop)
        closed.add_done_callback(lambda _: self.loop.call_soon_threadsafe(self.loop.stop))
        if not threading.current_thread().name.startswith("endstop-"):
            closed.result()

    def _serve(self) -> None:
        self.loop.run_forever()
        if pending := asyncio.all_tasks(self.loop):  # callers that are being handed their results
            self.loop.run_until_complete(asyncio.wait(pending, timeout=5))
        self.loop.close()


class Stream:
    """Yields `Delta`s as they come. Dropping or closing it aborts what is still running."""

    def __init__(self, llm: "LLM", stream: AsyncStream) -> None:
        self._llm = llm
        self._stream = stream

    def abort(self) -> None:
        """End every sample now. The deltas that remain include each one's `abort` completion."""
        self.close()

    def close(self) -> list[Completion]:
        """Abort what is still running, and return each sample's completion."""
        return self._llm._thread.run(self._stream.aclose())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            return self._llm._thread.run(anext(self._stream))
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LLM:
    """A model on a backend. It takes what `AsyncLLM` takes, and any thread may call it."""

    def __init__(
        self,
        model: ModelLike,
        backend: str | Backend = "local",
        url: str | Sequence[str] | None = None,
        params: ParamsLike = None,
        strict: bool = False,
        checkpoint_defaults: bool = False,
        **options: Any,
    ) -> None:
        self._llm = AsyncLLM(model, backend, url, params, strict, checkpoint_defaults, **options)
        self.checkpoint = self._llm.checkpoint
        self.params = self._llm.params
        self.backend = self._llm.backend
        self._thread = _LoopThread()
        self._finalizer = weakref.finalize(self, self._thread.shut_down, self._llm)
        try:
            self._thread.run(self._llm.start())
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Build from a config file. `overrides` replace its model, backend and other arguments."""
        return cls(**load_config(path).llm_arguments(**overrides))

    @overload
    def generate(
        self,
        prompts: Prompts,
        params: ParamsLike = None,
        *,
        return_exceptions: Literal[False] = False,
        **settings: Any,
    ) -> list[Completion]: ...

    @overload
    def generate(
        self,
        prompts: Prompts,
        params: ParamsLike = None,
        *,
        return_exceptions: bool,
        **settings: Any,
    ) -> list[Result]: ...

    def generate(
        self,
        prompts: Prompts,
        params: ParamsLike = None,
        *,
        return_exceptions: bool = False,
        **settings: Any,
    ) -> list[Completion] | list[Result]:
        """See `AsyncLLM.generate`."""
        return self._thread.run(
            self._llm.generate(prompts, params, return_exceptions=return_exceptions, **settings)
        )

    def stream(self, prompts: Prompts, params: ParamsLike = None, **settings: Any) -> Stream:
        """The deltas of every sample, as they come."""

        async def on_the_loop() -> AsyncStream:
            return self._llm.stream(prompts, params, **settings)

        return Stream(self, self._thread.run(on_the_loop()))

    def resume(self, completion: Completion, params: ParamsLike = None) -> Completion:
        """See `AsyncLLM.resume`."""
        return self._thread.run(self._llm.resume(completion, params))

    def submit(
        self, prompts: Prompts, params: ParamsLike = None, **settings: Any
    ) -> Future[list[Completion]]:
        """`generate` without waiting. Cancelling the future aborts it."""
        return self._thread.submit(self._llm.generate(prompts, params, **settings))

    def update_weights(self, weights: WeightsLike, version: str | None = None) -> str:
        """See `AsyncLLM.update_weights`."""
        return self._thread.run(self._llm.update_weights(weights, version))

    def abort(self) -> None:
        """End what other threads have in flight. Each sample comes back as `abort`."""
        self._thread.run(self._llm.abort())

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
