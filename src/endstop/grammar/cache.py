"""Compiles each constraint once, away from the requests that are running."""

import asyncio
import json
import threading
from collections import OrderedDict
from concurrent.futures import Future
from typing import TYPE_CHECKING

from endstop.contract.errors import RefusedError
from endstop.contract.params import SamplingParams
from endstop.contract.vocabulary import Vocabulary

if TYPE_CHECKING:
    from endstop.grammar.compiled import Compiler, Grammar

_MAX_CACHED_GRAMMARS = 1024
_MAX_CACHED_BYTES = 512 << 20
# A full garbage collection holds the GIL for about a microsecond for each of the parsers' items.
_MAX_CACHED_ITEMS = 200_000
_MAX_COMPILES_AT_ONCE = 16
# Large sources take seconds. They queue apart, so that they never keep a small one waiting.
_LARGE_SOURCE, _MAX_LARGE_COMPILES_AT_ONCE = 32 << 10, 2

_Key = tuple[str, str]


class GrammarCache:
    """An LRU cache of compiled grammars for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()
        self._compile_slots = threading.Semaphore(_MAX_COMPILES_AT_ONCE)
        self._large_compile_slots = threading.Semaphore(_MAX_LARGE_COMPILES_AT_ONCE)
        self._entries: OrderedDict[_Key, Future[Grammar]] = OrderedDict()

    async def get(self, params: SamplingParams) -> "Grammar | None":
        """The compiled form of the constraint in `params`, if there is one."""
        setting = params.constraint
        if setting is None:
            return None
        value = getattr(params, setting)
        key = (setting, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        future = self._entries.get(key)
        if future is None:
            self._evict()
            future = self._entries[key] = Future()
            future.set_running_or_notify_cancel()  # one waiter's cancel must not reach the others
            # XGrammar cannot be interrupted; a daemon lets Ctrl-C exit anyway.
            threading.Thread(target=self._compile, args=(key, future), daemon=True).start()
        self._entries.move_to_end(key)
        return future.result() if future.done() else await asyncio.wrap_future(future)

    def _compile(self, key: _Key, future: "Future[Grammar]") -> None:
        try:
            with self._large_compile_slots if len(key[1]) > _LARGE_SOURCE else self._compile_slots:
                future.set_result(self._ready_compiler(key[0]).compile(*key))
        except Exception as error:
            # A refusal is cached too, and its frames would keep the half-read grammar alive.
            error.__context__ = None
            future.set_exception(error.with_traceback(None))

    def _ready_compiler(self, setting: str) -> "Compiler":
        with self._compiler_lock:
            if self._compiler is None:
                try:
                    from endstop.grammar.compiled import Compiler
                except ImportError as error:
                    raise RefusedError(
                        f"{setting} needs XGrammar ({error}). Install Endstop's 'grammar' extra."
                    ) from None
                self._compiler = Compiler(self._vocabulary)
            return self._compiler

    def _evict(self) -> None:
        """Keep the most recently used grammars that fit, and room for one more."""
        size = items = 0
        for count, (key, future) in enumerate(reversed(list(self._entries.items())), 1):
            if future.done() and not future.exception():
                size += future.result().size_bytes
                items += future.result().item_count()
            if (
                count >= _MAX_CACHED_GRAMMARS
                or size > _MAX_CACHED_BYTES
                or items > _MAX_CACHED_ITEMS
            ):
                del self._entries[key]
