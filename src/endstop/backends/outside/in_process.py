"""What every in-process path shares: its options, and using an engine on the loop that owns it."""

import asyncio
import importlib
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from types import ModuleType
from typing import Any

from endstop.backends.options import parse_options
from endstop.backends.outside.connection import CommonOptions, Connection
from endstop.backends.outside.dialect import Leg
from endstop.backends.protocol import Opening
from endstop.contract.errors import EngineError, SettingError, as_engine_errors
from endstop.contract.params import SETTING_SPELLINGS
from endstop.contract.sample import Chunk

_ALSO_ENGINE_ARGUMENTS = {"seed", "return_sampling_mask"}


class InProcessConnection(Connection):
    """Wraps the `engine` option, or else starts an engine with the options that are not ours."""

    name: str
    tokenizer: Any = None  # the engine's, if it has one

    def __init__(self, opening: Opening) -> None:
        self.checkpoint, self.description = opening.checkpoint, self.name
        arguments = dict(opening.options)
        self.engine: Any = arguments.pop("engine", None)
        self.owns_engine = self.engine is None
        ours = {*CommonOptions.model_fields, *SETTING_SPELLINGS} - _ALSO_ENGINE_ARGUMENTS
        own = {k: arguments.pop(k) for k in list(arguments) if k in ours or not self.owns_engine}
        self.options = parse_options(CommonOptions, self.name, own)
        self._lent_loop = _LentLoop()
        if self.owns_engine:
            source = {k: getattr(opening.checkpoint, k) for k in ("revision", "trust_remote_code")}
            with as_engine_errors(self.name):
                self.engine = self.start_engine(opening, source | arguments)

    def start_engine(self, opening: Opening, arguments: dict[str, Any]) -> Any:
        raise SettingError(f"The {self.name} backend needs a url, or a running engine=.")

    def owner_loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that the engine's own tasks are on, once it has any."""
        return None

    def run_here(self, leg: Leg) -> AsyncGenerator[Chunk, None]:
        """`run`, on the engine's loop."""
        raise NotImplementedError

    async def tokenize(self, text: str) -> list[int] | None:
        return self.tokenizer and list(self.tokenizer.encode(text, add_special_tokens=False))

    async def close(self) -> None:
        if self.owns_engine:
            self.engine.shutdown()

    async def run(self, leg: Leg) -> AsyncGenerator[Chunk, None]:
        owner = self.owner_loop()
        here = owner is None or owner is asyncio.get_running_loop()
        chunks = self.run_here(leg) if owner is None or here else self._run_on(owner, leg)
        with as_engine_errors(self.name):
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    async def on_engine_loop(self, work: Coroutine[Any, Any, None]) -> None:
        owner = self.owner_loop()
        with as_engine_errors(self.name):
            if owner is None or owner is asyncio.get_running_loop():
                await work
                return
            with self._lent_loop.running(owner):
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, owner))

    def require(self, module: str) -> ModuleType:
        try:
            return importlib.import_module(module)
        except ImportError as error:
            raise EngineError(
                f"The {self.name} backend cannot import {module} ({error}). Install the engine in "
                "this environment, or give the url of its server."
            ) from error

    async def _run_on(
        self, owner: asyncio.AbstractEventLoop, leg: Leg
    ) -> AsyncGenerator[Chunk, None]:
        if owner.is_closed():
            raise EngineError(f"The event loop of {self.name} has closed. Start the engine again.")
        home = asyncio.get_running_loop()
        inbox: asyncio.Queue[Chunk | BaseException | None] = asyncio.Queue()

        async def relay() -> None:
            ending: BaseException | None = None
            try:
                async with aclosing(self.run_here(leg)) as chunks:
                    async for chunk in chunks:
                        home.call_soon_threadsafe(inbox.put_nowait, chunk)
            except BaseException as error:
                ending = error
            with suppress(RuntimeError):  # our loop has closed
                home.call_soon_threadsafe(inbox.put_nowait, ending)

        with self._lent_loop.running(owner):
            relayed, ended = asyncio.run_coroutine_threadsafe(relay(), owner), False
            try:
                while isinstance(item := await inbox.get(), Chunk):
                    yield item
                ended = True
                if item is not None:
                    raise item
            finally:
                if not ended and relayed.cancel():
                    with suppress(TimeoutError):  # the engine aborts before its loop is stopped
                        async with asyncio.timeout(1):
                            while isinstance(await inbox.get(), Chunk):
                                pass


class _LentLoop:
    """Runs an engine's idle event loop in a thread, just while we have requests on it.

    SGLang's `Engine.generate` runs its loop only during a call, and fails if it is running.
    """

    def __init__(self) -> None:
        self._users = 0
        self._stop: Callable[[], None] | None = None

    @contextmanager
    def running(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        if not self._users and not loop.is_running():
            thread = threading.Thread(target=loop.run_forever, name="endstop-lent", daemon=True)
            thread.start()

            def stop() -> None:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()

            self._stop = stop
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and self._stop:
                self._stop()
                self._stop = None
