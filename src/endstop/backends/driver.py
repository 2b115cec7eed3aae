"""The driver: it feeds a sample's chunks to its builder, and acts on the backend's verdicts."""

import asyncio
import warnings
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from endstop.backends.completion_builder import CompletionBuilder
from endstop.backends.loras import Loras
from endstop.backends.pause import Pause
from endstop.backends.phases import in_phases
from endstop.backends.protocol import Backend, Job
from endstop.contract.completion import Completion, Delta
from endstop.contract.errors import (
    ApproximateWarning,
    EngineUnavailableError,
    RefusedError,
    as_engine_errors,
)
from endstop.contract.limits import MAX_KEPT_IDS
from endstop.contract.message import Message, MessageStream
from endstop.contract.support import Support, Verdict
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.cache import GrammarCache
from endstop.grammar.grammar import Grammar
from endstop.off_loop import off_loop

DeltaSink = Callable[[Delta], None]
_JUDGING_SECONDS_AFTER_ABORT = 5.0  # or each of `n` might use up a validation's budget in turn
_MOST_ABORTS_IN_A_ROW, _SECONDS_AFTER_AN_ABORT = 8, 0.25
_TOO_MANY_KEPT = Verdict(
    "return_kept_sets",
    Support.APPROXIMATE,
    f"a token was drawn from over {MAX_KEPT_IDS:,} ids, so its count is 0",
    f"give a top_k of at most {MAX_KEPT_IDS:,}",
)


class Driver:
    """Runs samples on one backend, and holds them to the contract."""

    def __init__(self, backend: Backend, vocabulary: Vocabulary, strict: bool) -> None:
        self._backend = backend
        self._strict = strict
        self._grammars = GrammarCache(vocabulary)
        self._warned: set[Verdict] = set()
        self.pause = Pause()
        self.loras = Loras(backend, self.pause)

    async def run(
        self,
        builder: CompletionBuilder,
        sink: DeltaSink | None,
        is_aborted: Callable[[], bool],
        keeps_tokens: bool = False,
    ) -> Completion:
        """Generate to the end. A cancel while `is_aborted()` ends the sample as `abort`."""
        grammar, sample = None, builder.sample
        if sink and sample.reply and sample.reply.is_chat:
            sink = partial(_with_message, sink, sample.reply.stream(sample.index))
        try:
            with as_engine_errors(self._backend.name):
                if not is_aborted():
                    grammar = await self._grammars.get(sample.params, sample.reasoning)
                    await self._in_turns(builder, grammar, sink, keeps_tokens)
        except asyncio.CancelledError:
            if not is_aborted():
                raise
        last = builder.end()
        is_complete = await _judge(grammar, builder, is_aborted) if grammar else False
        done = last.completion = builder.completion(is_complete)
        if sink:
            sink(last)
        return done

    async def _in_turns(
        self,
        builder: CompletionBuilder,
        grammar: Grammar | None,
        sink: DeltaSink | None,
        keeps_tokens: bool,
    ) -> None:
        """Generate, and go on after each pause. A resumed sample may be at its end already."""
        pause, fruitless_aborts = self.pause, 0
        lora_name, lora = builder.sample.params.lora, None
        while not builder.matcher.finish_reason:
            before = len(builder.matcher.token_ids)
            await pause.wait()
            if lora and lora.name not in self.loras.loaded:
                return  # as an abort, which keeps its tokens
            lora = self.loras.get(lora_name) if lora_name else None
            async with pause.turn(lora) as turn:
                # A reply that is not streamed would lose its tokens to the next pause.
                streamed = sink is not None or keeps_tokens or pause.has_been_used
                rest = replace(builder.remainder(), lora=lora) if lora else builder.remainder()
                await self._generate(Job(rest, grammar, streamed, self._strict), builder, sink)
            if builder.matcher.finish_reason:
                return
            if turn.expired():
                await pause.wait()
                if pause.version_before:
                    builder.label_from(before, pause.version_before)
            elif not builder.sample.outlives_aborts:
                return
            elif len(builder.matcher.token_ids) > before:
                fruitless_aborts = 0
            elif (fruitless_aborts := fruitless_aborts + 1) < _MOST_ABORTS_IN_A_ROW:
                await asyncio.sleep(_SECONDS_AFTER_AN_ABORT * fruitless_aborts)
            else:
                raise EngineUnavailableError(
                    f"{self._backend.name} keeps aborting this request. Check its log."
                )

    async def _generate(self, job: Job, builder: CompletionBuilder, sink: DeltaSink | None) -> None:
        """Until the sample ends or the engine aborts it. The last delta is left to `run`."""
        grammar_verdicts = [*job.grammar.verdicts] if job.grammar else []
        grammar_verdicts += job.sample.reply.verdicts if job.sample.reply else ()
        lora, matcher = job.sample.lora, builder.matcher
        async with aclosing(in_phases(self._backend, job)) as chunks:
            async for chunk in chunks:
                if chunk.verdicts or grammar_verdicts:
                    for verdict in (*chunk.verdicts, *grammar_verdicts):
                        self._act_on(verdict, builder)
                    grammar_verdicts = []
                if chunk.kept_sets and None in chunk.kept_sets:
                    self._act_on(_TOO_MANY_KEPT, builder)
                if lora:  # engines report the version of the base weights
                    chunk.extra.pop("weight_versions", None)
                    chunk.weight_versions = [lora.version] * len(chunk.token_ids)
                delta = builder.add(chunk)
                if matcher.finish_reason:
                    return
                if sink and delta.token_ids:
                    sink(delta)
                if chunk.aborted:
                    return

    def _act_on(self, verdict: Verdict, builder: CompletionBuilder) -> None:
        name, way_out = self._backend.name, verdict.way_out[:1].upper() + verdict.way_out[1:]
        if verdict.support is Support.REFUSED:
            raise RefusedError(
                f"The {name} backend refuses {verdict.setting}: {verdict.reason}. {way_out}."
            )
        if verdict.support is not Support.APPROXIMATE:
            return
        message = f"{verdict.setting} is approximate on the {name} backend: {verdict.reason}."
        if self._strict:
            raise RefusedError(f"{message} {way_out}, or turn strict off.")
        if verdict not in self._warned:
            self._warned.add(verdict)
            warnings.warn(f"{message} {way_out}.", ApproximateWarning, stacklevel=2)
        builder.note_approximate(verdict)


def _with_message(sink: DeltaSink, stream: MessageStream, delta: Delta) -> None:
    finish_reason = delta.completion.finish_reason if delta.completion else None
    delta.message = stream.feed(delta.token_ids, finish_reason)
    sink(delta)


async def _is_complete(grammar: Grammar, builder: CompletionBuilder) -> bool:
    if not await grammar.judge(*builder.content()):
        return False
    reply = builder.sample.reply
    if not (reply and reply.verdicts):
        return True
    return await off_loop(lambda: reply.validates(builder.completion(True).message or Message()))


async def _judge(
    grammar: Grammar, builder: CompletionBuilder, is_aborted: Callable[[], bool]
) -> bool:
    """Whether the output is known to satisfy the grammar. An abort meanwhile loses no tokens."""
    judging = asyncio.ensure_future(_is_complete(grammar, builder))
    try:
        while True:
            try:
                seconds = _JUDGING_SECONDS_AFTER_ABORT if is_aborted() else None
                await asyncio.wait([judging], timeout=seconds)
                return judging.done() and judging.result()
            except asyncio.CancelledError:
                if not is_aborted():
                    raise
    finally:
        judging.cancel()
