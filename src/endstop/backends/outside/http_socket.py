"""One HTTP/1.1 connection, on asyncio and llhttp."""

import asyncio
import time
from contextlib import suppress
from typing import cast

import httptools


class HttpSocket(asyncio.Protocol):
    """Carries one exchange at a time. Every failure is an `OSError`."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.last_heard = time.monotonic()
        self.status = 0  # until the reply's head has come
        self.headers: dict[bytes, bytes] = {}  # by lower-case name
        self._body: list[bytes] = []
        self.on_body = self._body.append  # the parser calls the `on_` methods
        self._parser = httptools.HttpResponseParser(self)
        self._is_complete = self._keeps_alive = True
        self._error: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def is_reusable(self) -> bool:
        return self._is_complete and self._keeps_alive and not self._error

    async def send(self, request: bytes, silent_seconds: float) -> None:
        """Returns once the reply's head has come."""
        self.status, self.headers, self._is_complete = 0, {}, False
        self._body.clear()
        self.last_heard = time.monotonic()
        self._watch(silent_seconds)
        self._transport.write(request)
        while not self.status:
            await self.arrival()

    def take(self) -> bytes | None:
        """The body's bytes that have come since the last call, or `None` after its end."""
        if not self._body:
            return None if self._is_complete else b""
        data = b"".join(self._body)
        self._body.clear()
        return data

    def arrival(self) -> asyncio.Future[None]:
        """Await this when there is nothing to take."""
        if self._error:
            raise self._error
        self._waiter = self.loop.create_future()
        return self._waiter

    async def read_body(self) -> bytes:
        while not self._is_complete:
            await self.arrival()
        return self.take() or b""

    def drop(self, cause: OSError | None = None) -> None:
        """Close at once. What has come can still be taken."""
        self._error = self._error or cause or ConnectionError("the connection was closed")
        self._stop_watching()
        with suppress(RuntimeError):  # its loop has closed
            self._transport.abort()
            self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.last_heard = time.monotonic()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.drop(ConnectionError("its reply is not HTTP"))
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        is_framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not (is_framed or error or self._error):
            self._is_complete = True  # such a body ends with its connection
        self.drop(ConnectionError(str(error)) if error else None)
        del self._parser  # it holds this object, so only the cycle collector would free them

    def on_message_begin(self) -> None:
        if self._is_complete:  # such as a 408 on an idle connection; it answers nothing of ours
            raise ConnectionError

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keeps_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        if self.status:
            self._is_complete = True
            self._stop_watching()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _watch(self, silent_seconds: float) -> None:
        """One timer for each period, and not one for each read."""
        left = self.last_heard + silent_seconds - time.monotonic()
        if left > 0:
            self._watchdog = self.loop.call_later(left, self._watch, silent_seconds)
        else:
            self.drop(TimeoutError())

    def _stop_watching(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
