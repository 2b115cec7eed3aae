"""What every request passes first: the keys and the limit on its body."""

import hmac
from typing import Any

from fastapi import Depends
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endstop.server.errors import ErrorResponse, HttpError

_OPEN_ROUTES = {"/health", "/ready", "/metrics", "/docs", "/openapi.json"}


class AuthAndLimits:
    """ASGI middleware. The admin key is taken wherever the API key is."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, admin_key: str | None, max_body_bytes: int
    ) -> None:
        self._app, self._limit = app, max_body_bytes
        self._api_key, self._admin_key = api_key, admin_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, scope["body_bytes"] = Headers(scope=scope), 0
        too_large = f"The body is over the limit of {self._limit:,} bytes."

        async def counted_receive() -> Message:
            message = await receive()
            scope["body_bytes"] += len(message.get("body", b""))
            if scope["body_bytes"] > self._limit:
                raise HTTPException(413, too_large)
            return message

        app, is_admin = self._app, _has(headers, self._admin_key)
        is_client = _has(headers, self._api_key)
        if self._admin_key and not is_admin:
            scope["admin_refusal"] = 403 if is_client else 401
        if self._api_key and not (is_admin or is_client or scope["path"] in _OPEN_ROUTES):
            app = ErrorResponse(HttpError(401, "The API key is missing or wrong."))
        elif int(headers.get("content-length", 0)) > self._limit:
            app = ErrorResponse(HttpError(413, too_large))
        await app(scope, counted_receive, send)


async def needs_admin_key(request: Request) -> None:
    """For a route that only the admin key may use, if the server has one."""
    if status := request.scope.get("admin_refusal"):
        raise HttpError(status, "This route needs the server's admin key.")


FOR_THE_ADMIN: dict[str, Any] = {"dependencies": [Depends(needs_admin_key)]}


def _has(headers: Headers, key: str | None) -> bool:
    """As OpenAI's clients send it, or Anthropic's."""
    if not key:
        return False
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in given)
