"""The response that runs a request: it aborts on a disconnect and never outruns its reader."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endstop.async_llm import AsyncLLM
from endstop.contract.completion import Completion, Delta
from endstop.contract.errors import EndstopError
from endstop.off_loop import LARGE, off_loop
from endstop.prepare import PreparedRequest
from endstop.server.bodies import Streamable, StreamOptions
from endstop.server.choice_delta import ChoiceDelta, ReplyFormat, usage
from endstop.server.encoding import encoded, encoded_in_pieces, json_response
from endstop.server.errors import HttpError, error_events, error_response
from endstop.server.metrics import Metrics
from endstop.server.repeats import check_repeats, prompt_repeats

STALLED_READER_SECONDS = 60.0
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

_Parts = Sequence[Delta | Completion]
_Encode = Callable[[Any], bytes]


class Generator:
    """An LLM with a bound on the samples that wait for it."""

    def __init__(self, llm: AsyncLLM, metrics: Metrics, max_queue: int) -> None:
        self.llm, self.metrics, self.max_queue = llm, metrics, max_queue
        self.in_flight = 0
        metrics.in_flight.set_function(lambda: self.in_flight)


class Generation(Response):
    """Generates while it responds, whole or as server-sent events."""

    def __init__(
        self,
        generator: Generator,
        body: Streamable,
        requests: list[PreparedRequest],
        reply_format: ReplyFormat,
    ) -> None:
        super().__init__()
        self._generator, self._request, self._format = generator, body, reply_format
        self._requests, self._params = requests, requests[0].resolved
        self._options = body.stream_options or StreamOptions()
        self._tokens_sent: Counter[tuple[int, int]] = Counter()  # by prompt and sample
        self._prompt_repeats = prompt_repeats(body, self._params)
        check_repeats(self._prompt_repeats * self._params.n * reply_format.prompt_tokens)
        self._begun: set[tuple[int, int]] = set()
        self._started = False
        self._sending_since: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generator = self._generator
        self._unfinished = samples = len(self._requests) * self._params.n
        if generator.in_flight and generator.in_flight + samples > generator.max_queue:
            full = HttpError(429, f"The queue of {generator.max_queue:,} samples is full. Retry.")
            await error_response(full)(scope, receive, send)
            return
        generator.in_flight += samples
        work = asyncio.ensure_future(self._respond(scope, receive, send))
        gone = asyncio.ensure_future(receive())  # with the body read, only a disconnect can come
        try:
            while not (work.done() or gone.done() or self._has_stalled()):
                patience = STALLED_READER_SECONDS / 4
                await asyncio.wait([work, gone], timeout=patience, return_when="FIRST_COMPLETED")
        finally:
            work.cancel()
            gone.cancel()
            generator.in_flight -= samples
            generator.metrics.finished("abort", self._unfinished)

    def _has_stalled(self) -> bool:
        since = self._sending_since
        return since is not None and time.monotonic() - since > STALLED_READER_SECONDS

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not self._request.stream:
                reply = await self._written(self._whole, await self._completions())
                await json_response(reply)(scope, receive, send)
                return
            await self._stream(send)
        except Exception as error:
            self._generator.metrics.finished("error", self._unfinished)
            self._unfinished = 0
            if not self._started:
                await error_response(error)(scope, receive, send)
                return
            await self._send(send, error_events(error), more=False)
        else:
            await self._send(send, b"data: [DONE]\n\n", more=False)

    async def _completions(self) -> list[Completion]:
        completions = []
        for result in await self._generator.llm.generate(self._requests, return_exceptions=True):
            if isinstance(result, EndstopError):
                raise result
            self._count(result)
            completions.append(result)
        return completions

    async def _stream(self, send: Send) -> None:
        if self._params.prompt_logprobs is not None:  # they come first, and are known only last
            await self._send(send, await self._written(self._events, await self._completions()))
        else:
            async with self._generator.llm.stream(self._requests) as stream:
                async for first in stream:
                    deltas = [first, *stream.take_ready()]
                    for delta in deltas:
                        if delta.completion:
                            self._count(delta.completion)
                    await self._send(send, await self._written(self._events, deltas))
        if self._options.include_usage:
            await self._send(send, b"data: %s\n\n" % encoded(self._format.with_usage([], True)))

    async def _written(self, write: Callable[[_Parts, _Encode], bytes], parts: _Parts) -> bytes:
        """Off the event loop, if there is much to write."""
        size, for_a_token = 0, 1 + (self._params.logprobs or 0)
        for part in parts:
            size += 1 + len(part.token_ids) * for_a_token
            if self._prompt_repeats and (part.request_index, part.index) not in self._begun:
                self._begun.add((part.request_index, part.index))
                size += len(self._requests[part.request_index].prompt) * self._prompt_repeats
        if size < LARGE:
            return write(parts, encoded)
        return await off_loop(partial(write, parts, encoded_in_pieces))

    def _whole(self, parts: _Parts, encode: _Encode) -> bytes:
        return encode(self._format.with_usage(map(self._delta_of, parts), streamed=False))

    def _events(self, parts: _Parts, encode: _Encode) -> bytes:
        events = (self._event(self._delta_of(part)) for part in parts)
        return b"".join([b"data: %s\n\n" % encode(event) for event in events])

    def _delta_of(self, part: Delta | Completion) -> ChoiceDelta:
        return ChoiceDelta.of(part, self._format.is_chat)

    def _event(self, delta: ChoiceDelta) -> dict[str, Any]:
        before, event = self._format.completion_tokens, self._format.write([delta])
        if self._options.continuous_usage_stats:  # as in vLLM, each choice has a count of its own
            choice = delta.prompt_index, delta.index
            prompt = self._requests[delta.prompt_index].prompt
            self._tokens_sent[choice] += self._format.completion_tokens - before
            event["usage"] = usage(len(prompt), self._tokens_sent[choice])
        return event

    def _count(self, completion: Completion) -> None:
        self._unfinished -= 1
        self._generator.metrics.completed(completion)

    async def _send(self, send: Send, data: bytes, more: bool = True) -> None:
        """The headers wait for the first token, so that a refusal gets a status of its own."""
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._sending_since = time.monotonic()
        await send({"type": "http.response.body", "body": data, "more_body": more})
        self._sending_since = None
