"""What every request passes first: the API key and the limit on its body."""

import asyncio
import hmac
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endstop.server.errors import HttpError, error_events, error_response
from endstop.server.metrics import Metrics

_OPEN_ROUTES = {"/health", "/metrics", "/docs", "/openapi.json"}
_CLIENT_LEFT = 499  # nginx's code


class AuthAndLimits:
    """ASGI middleware that checks the API key and the body's size, and times each request.

    It also tells the client of a request that is cut off when the server stops.
    """

    def __init__(
        self, app: ASGIApp, metrics: Metrics, api_key: str | None, max_body_bytes: int
    ) -> None:
        self._app, self._metrics, self._limit = app, metrics, max_body_bytes
        self._api_key = api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, started = Headers(scope=scope), time.monotonic()
        too_large = f"The body is over the limit of {self._limit:,} bytes."
        status, scope["body_bytes"] = _CLIENT_LEFT, 0
        is_streaming = False

        async def counted_receive() -> Message:
            message = await receive()
            scope["body_bytes"] += len(message.get("body", b""))
            if scope["body_bytes"] > self._limit:
                raise HTTPException(413, too_large)
            return message

        async def watched_send(message: Message) -> None:
            nonlocal status, is_streaming
            status = message.get("status", status)
            await send(message)
            is_streaming = message.get("more_body", False)

        app = self._app
        if scope["path"] not in _OPEN_ROUTES and not self._is_authorised(headers):
            app = error_response(HttpError(401, "The API key is missing or wrong."))
        elif int(headers.get("content-length", 0)) > self._limit:
            app = error_response(HttpError(413, too_large))
        try:
            await app(scope, counted_receive, watched_send)
        except asyncio.CancelledError:  # only by the server, at the end of its drain
            cut = HttpError(503, "The server stopped before this request ended. Send it again.")
            with suppress(asyncio.CancelledError):  # a client that reads nothing is not waited for
                if is_streaming:
                    await send({"type": "http.response.body", "body": error_events(cut)})
                elif status == _CLIENT_LEFT:
                    await error_response(cut)(scope, receive, watched_send)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never a client's own text
            self._metrics.requests.labels(route, status).observe(time.monotonic() - started)

    def _is_authorised(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key_bytes = key.encode("latin-1") if scheme.lower() == "bearer" else b""
        return self._api_key is None or hmac.compare_digest(key_bytes, self._api_key)
