"""`LLM`: `AsyncLLM` without the awaiting."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self, overload

from endstop import forking
from endstop.async_llm import AsyncLLM, ModelLike
from endstop.backends.given_weights import WeightsLike
from endstop.backends.protocol import Backend
from endstop.call import AsyncStream, Result
from endstop.config import load_config
from endstop.contract.completion import Completion, Delta
from endstop.contract.lora import Lora
from endstop.contract.params import ParamsLike
from endstop.contract.request import Prompts
from endstop.groups import Groups, GroupsLike
from endstop.loop_thread import LoopThread
from endstop.score import Completions, Continuations, Score


class Stream:
    """Yields `Delta`s as they come. Dropping or closing it aborts what is still running."""

    def __init__(self, llm: "LLM", stream: AsyncStream) -> None:
        self._llm = llm  # which would close if it were dropped
        self._thread = llm._thread
        self._stream = stream

    def abort(self) -> None:
        """End every sample now. The deltas that remain include each one's `abort` completion."""
        self.close()

    def close(self) -> list[Completion]:
        """Abort what is still running, and return each sample's completion."""
        return self._thread.run(self._stream.aclose())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            return self._thread.run(anext(self._stream))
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
        self._start_thread()
        forking.call_in_child(self._new_lock)
        try:
            self._thread.run(self._llm.start())
        except BaseException:
            self.close()
            raise

    @property
    def backend(self) -> Backend:
        return self._llm.backend

    @property
    def _thread(self) -> LoopThread:
        if self._own_thread.is_inherited:
            with self._lock:
                if self._own_thread.is_inherited and self._finalizer.detach():
                    self._start_thread()
        return self._own_thread

    def _start_thread(self) -> None:
        thread = LoopThread()
        self._finalizer = weakref.finalize(self, thread.shut_down, self._llm.close)
        self._own_thread = thread

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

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

    def score(
        self,
        prompts: Prompts | Completions,
        continuations: Continuations | None = None,
        params: ParamsLike = None,
        **settings: Any,
    ) -> list[Score]:
        """See `AsyncLLM.score`."""
        return self._thread.run(self._llm.score(prompts, continuations, params, **settings))

    @overload
    def resume(self, completion: Completion, params: ParamsLike = None) -> Completion: ...

    @overload
    def resume(
        self, completion: Iterable[Completion], params: ParamsLike = None
    ) -> list[Completion]: ...

    def resume(
        self, completion: Completion | Iterable[Completion], params: ParamsLike = None
    ) -> Completion | list[Completion]:
        """See `AsyncLLM.resume`."""
        return self._thread.run(self._llm.resume(completion, params))  # type: ignore[return-value]

    def first_groups(
        self, k: int, groups: GroupsLike, params: ParamsLike = None, **settings: Any
    ) -> Groups:
        """See `AsyncLLM.first_groups`."""
        return self._thread.run(self._llm.first_groups(k, groups, params, **settings))

    def submit(
        self, prompts: Prompts, params: ParamsLike = None, **settings: Any
    ) -> Future[list[Completion]]:
        """`generate` without waiting. Cancelling the future aborts it.

        Its callbacks run one at a time in a thread of their own, and may use this LLM.
        """
        return self._thread.submit(self._llm.generate(prompts, params, **settings))

    def update_weights(self, weights: WeightsLike, version: str | None = None) -> str:
        """See `AsyncLLM.update_weights`."""
        return self._thread.run(self._llm.update_weights(weights, version))

    @property
    def batch_invariant(self) -> bool:
        """See `AsyncLLM.batch_invariant`."""
        return self._llm.batch_invariant

    @property
    def loras(self) -> Mapping[str, Lora]:
        """See `AsyncLLM.loras`."""
        return self._llm.loras

    def load_lora(
        self, name: str, folder: str | os.PathLike[str], version: str | None = None
    ) -> str:
        """See `AsyncLLM.load_lora`."""
        return self._thread.run(self._llm.load_lora(name, folder, version))

    def unload_lora(self, name: str) -> None:
        """See `AsyncLLM.unload_lora`."""
        self._thread.run(self._llm.unload_lora(name))

    @property
    def is_paused(self) -> bool:
        return self._llm.is_paused

    def pause_generation(self) -> None:
        """See `AsyncLLM.pause_generation`."""
        self._thread.run(self._llm.pause_generation())

    def resume_generation(self, version: str | None = None) -> None:
        """See `AsyncLLM.resume_generation`."""
        self._thread.run(self._llm.resume_generation(version))

    def abort(self) -> None:
        """End what other threads have in flight. Each sample comes back as `abort`."""
        self._thread.run(self._llm.abort())

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
