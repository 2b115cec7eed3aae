"""The response that runs a request: it ends on a disconnect and never outruns its reader."""

import asyncio
import time
from contextlib import aclosing
from functools import partial

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endstop.off_loop import LARGE, off_loop
from endstop.prepare import PreparedRequest
from endstop.server.bodies import Streamable
from endstop.server.choice_delta import ChoiceDelta
from endstop.server.encoding import encoded, encoded_in_pieces, json_response
from endstop.server.errors import ErrorResponse
from endstop.server.generator import Parts, Source
from endstop.server.render import kept_with
from endstop.server.repeats import check_repeats, prompt_repeats
from endstop.server.reply_format import Encode, ReplyFormat

STALLED_READER_SECONDS = 60.0
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Generation(Response):
    """Generates while it responds, whole or as server-sent events."""

    def __init__(
        self,
        source: Source,
        body: Streamable,
        requests: list[PreparedRequest],
        reply_format: ReplyFormat,
    ) -> None:
        super().__init__()
        self._source, self._is_streamed, self._format = source, bool(body.stream), reply_format
        self._requests, self._params = requests, requests[0].resolved
        self._prompt_repeats = prompt_repeats(body, self._params)
        check_repeats(self._prompt_repeats * self._params.n * reply_format.prompt_tokens)
        self._size_of_a_token = 1 + (self._params.logprobs or 0)
        self._begun: set[tuple[int, int]] = set()
        self._started = False
        self._sending_since: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["reply_format"] = self._format  # for the access log, and for the end of a drain
        work = asyncio.ensure_future(self._respond(scope, receive, send))
        gone = asyncio.ensure_future(receive())  # with the body read, only a disconnect can come
        try:
            while not (work.done() or gone.done() or self._has_stalled()):
                patience = STALLED_READER_SECONDS / 4
                await asyncio.wait([work, gone], timeout=patience, return_when="FIRST_COMPLETED")
        finally:
            work.cancel()
            gone.cancel()

    def _has_stalled(self) -> bool:
        since = self._sending_since
        return since is not None and time.monotonic() - since > STALLED_READER_SECONDS

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        data, requests, send_more = b"", self._requests, scope.get("send_mid_stream", send)
        if session_id := Headers(scope=scope).get("x-session-id"):
            requests = [kept_with(session_id, each) for each in requests]
        write = self._events if self._is_streamed else self._whole
        try:
            async with aclosing(self._source.parts(requests, self._is_streamed)) as ready:
                async for parts in ready:
                    if self._size_of(parts) < LARGE:
                        data = write(parts, encoded)
                    else:
                        data = await off_loop(partial(write, parts, encoded_in_pieces))
                    if self._is_streamed:
                        await self._send(send_more if self._started else send, data)
        except Exception as error:
            if self._started:
                await self._send(send, self._format.failure(error), more=False)
            else:
                await ErrorResponse(error)(scope, receive, send)
            return
        if self._is_streamed:
            await self._send(send, self._format.ending(encoded), more=False)
        else:
            await json_response(data)(scope, receive, send)

    def _size_of(self, parts: Parts) -> int:
        """Of the work of writing them."""
        size = 0
        for part in parts:
            size += 1 + len(part.token_ids) * self._size_of_a_token
            if self._prompt_repeats and (part.request_index, part.index) not in self._begun:
                self._begun.add((part.request_index, part.index))
                size += len(self._requests[part.request_index].prompt) * self._prompt_repeats
        return size

    def _whole(self, parts: Parts, encode: Encode) -> bytes:
        is_chat = self._format.is_chat
        return encode(self._format.whole(ChoiceDelta.of(part, is_chat) for part in parts))

    def _events(self, parts: Parts, encode: Encode) -> bytes:
        events, reply_format = [], self._format
        for part in parts:
            events.append(reply_format.events(ChoiceDelta.of(part, reply_format.is_chat), encode))
        return b"".join(events)

    async def _send(self, send: Send, data: bytes, more: bool = True) -> None:
        """The headers wait for the first token, so that a refusal gets a status of its own."""
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._sending_since = time.monotonic()
        await send({"type": "http.response.body", "body": data, "more_body": more})
        self._sending_since = None
