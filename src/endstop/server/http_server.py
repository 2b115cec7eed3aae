"""uvicorn, with what it lacks: a time limit on half-sent requests, and a clean end to draining."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from endstop.server.errors import HttpError, error_json

MAX_HEAD_BYTES = 64 << 10
# A request that brings this much in each period may take longer, as a large body on a slow link.
_PROGRESS_BYTES = 64 << 10
_LAST_WORDS_SECONDS = 2


class HttpServer(uvicorn.Server):
    """Serves an app until a signal comes, and then drains."""

    def __init__(
        self,
        app: ASGIApp,
        receive_seconds: float,
        drain_seconds: int,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        class Connection(_TimedConnection):
            patience = receive_seconds

        config = uvicorn.Config(
            app,
            http=Connection,
            lifespan="off",
            log_level="warning",
            backlog=4096,
            timeout_graceful_shutdown=drain_seconds,
            timeout_keep_alive=30,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self.is_paused: Callable[[], bool] = lambda: False

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn cancels the requests that outlast the drain, but does not let them say so."""
        if self.is_paused():  # nothing could end the pause now
            self.config.timeout_graceful_shutdown = 0
        await super().shutdown(sockets)
        state = self.server_state
        for task in state.tasks:
            if not task.cancelling():  # after a second Ctrl-C
                task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORDS_SECONDS):
                while state.tasks or state.connections:
                    await asyncio.sleep(0.01)


class _TimedConnection(HttpToolsProtocol):
    """Closes itself if a request's headers or body stop coming, or come a drop at a time."""

    patience: float
    _timer: asyncio.TimerHandle | None = None
    _recent_bytes = 0
    _head_bytes: int | None = None  # while headers are arriving

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._start_timer()
        self._recent_bytes += len(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self._refuse(431, f"The headers are over the limit of {MAX_HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._start_timer()
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._stop_timer()
        super().on_message_complete()

    def _start_timer(self) -> None:
        if self._timer is None:
            self._timer, self._recent_bytes = self.loop.call_later(self.patience, self._check), 0

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        self._timer, cycle = None, self.cycle
        is_answering = cycle and not cycle.response_complete and not cycle.more_body
        if is_answering or self.pipeline or self._recent_bytes >= _PROGRESS_BYTES:
            self._start_timer()
        elif self._head_bytes is not None or (cycle and not cycle.response_started):
            self._refuse(408, f"The request did not arrive in {self.patience:g} s. Send it again.")
        else:  # it has asked nothing, or has had its answer
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        body = error_json(HttpError(status, message))
        reply = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}"
        )
        if not self.transport.is_closing():
            self.transport.write(reply.encode())
            self.transport.close()
