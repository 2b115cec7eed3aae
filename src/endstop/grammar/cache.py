"""Compiles each constraint once, away from the requests that are running."""

import asyncio
import json
import threading
from collections import OrderedDict
from concurrent.futures import Future
from typing import TYPE_CHECKING

from endstop.contract.markers import split_marker
from endstop.contract.params import SamplingParams
from endstop.contract.reasoning import PromptReasoning
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.grammar import Grammar
from endstop.grammar.leads import Lead

if TYPE_CHECKING:  # importing the schema library takes a while, so it waits for a first constraint
    from endstop.grammar.compiled import CompiledGrammar, Compiler

_MAX_CACHED_GRAMMARS = 1024
_MAX_CACHED_BYTES = 512 << 20
# A full garbage collection holds the GIL for about a microsecond for each of the parsers' items.
_MAX_CACHED_ITEMS = 200_000
_MAX_COMPILES_AT_ONCE = 16
# Large sources take seconds. They queue apart, so that they never keep a small one waiting.
_LARGE_SOURCE, _MAX_LARGE_COMPILES_AT_ONCE = 32 << 10, 2

_Key = tuple[str, str, Lead | None]


class GrammarCache:
    """An LRU cache of compiled grammars for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()
        self._compile_slots = threading.Semaphore(_MAX_COMPILES_AT_ONCE)
        self._large_compile_slots = threading.Semaphore(_MAX_LARGE_COMPILES_AT_ONCE)
        self._entries: OrderedDict[_Key, Future[CompiledGrammar]] = OrderedDict()

    async def get(
        self, params: SamplingParams, reasoning: PromptReasoning | None = None
    ) -> Grammar | None:
        """The compiled form of the constraint in `params`, if there is one."""
        setting = params.constraint
        if setting is None:
            return None
        value = getattr(params, setting)
        source = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if reasoning is None or params.constraint_scope == "output":
            return await self._compiled((setting, source, None))

        markers = self._vocabulary.markers
        form, ids = markers.reasoning, markers.special_ids
        header = split_marker(form.after_closer + form.answer_opener, ids)
        after, opening = await self._compiled((setting, source, Lead(header, padded=True))), None
        if not reasoning.is_open:
            header = split_marker(form.answer_opener, ids)
            lead = Lead(header, False, reasoning.reader.opener, form.before_opener)
            opening = await self._compiled((setting, source, lead))
        from endstop.grammar.answer import AnswerGrammar

        return AnswerGrammar(reasoning, after, opening)

    async def _compiled(self, key: _Key) -> "CompiledGrammar":
        future = self._entries.get(key)
        if future is None:
            self._evict()
            future = self._entries[key] = Future()
            future.set_running_or_notify_cancel()  # one waiter's cancel must not reach the others
            # XGrammar cannot be interrupted; a daemon lets Ctrl-C exit anyway.
            threading.Thread(target=self._compile, args=(key, future), daemon=True).start()
        self._entries.move_to_end(key)
        return future.result() if future.done() else await asyncio.wrap_future(future)

    def _compile(self, key: _Key, future: "Future[CompiledGrammar]") -> None:
        try:
            with self._large_compile_slots if len(key[1]) > _LARGE_SOURCE else self._compile_slots:
                future.set_result(self._ready_compiler().compile(*key))
        except Exception as error:
            # A refusal is cached too, and its frames would keep the half-read grammar alive.
            error.__context__ = None
            future.set_exception(error.with_traceback(None))

    def _ready_compiler(self) -> "Compiler":
        with self._compiler_lock:
            if self._compiler is None:
                from endstop.grammar.compiled import Compiler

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
