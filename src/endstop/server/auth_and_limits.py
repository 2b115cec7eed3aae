"""What every request passes first: the API key and the limit on its body."""

import hmac
import time

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endstop.server.errors import HttpError, error_response
from endstop.server.metrics import Metrics

_OPEN_ROUTES = {"/health", "/metrics", "/docs", "/openapi.json"}


class AuthAndLimits:
    """ASGI middleware that checks the API key and the body's size, and times each request."""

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
        status, scope["body_bytes"] = 499, 0  # nginx's code for a client that left

        async def counted_receive() -> Message:
            message = await receive()
            scope["body_bytes"] += len(message.get("body", b""))
            if scope["body_bytes"] > self._limit:
                raise HTTPException(413, too_large)
            return message

        async def watched_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        app = self._app
        if scope["path"] not in _OPEN_ROUTES and not self._is_authorised(headers):
            app = error_response(HttpError(401, "The API key is missing or wrong."))
        elif int(headers.get("content-length", 0)) > self._limit:
            app = error_response(HttpError(413, too_large))
        try:
            await app(scope, counted_receive, watched_send)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never a client's own text
            self._metrics.requests.labels(route, status).observe(time.monotonic() - started)

    def _is_authorised(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key_bytes = key.encode("latin-1") if scheme.lower() == "bearer" else b""
        return self._api_key is None or hmac.compare_digest(key_bytes, self._api_key)
