"""What is known of each request from outside: its id, its time and its line in the access log."""

import asyncio
import json
import re
import secrets
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endstop.server.errors import ErrorResponse, HttpError
from endstop.server.metrics import Metrics

ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's and Anthropic's clients look
_GIVEN_ID = re.compile(r"[!-~]{1,128}")
_CLIENT_LEFT = 499  # nginx's code


class Accounting:
    """ASGI middleware. It also answers for a request that crashes, or that a drain cuts off."""

    def __init__(self, app: ASGIApp, metrics: Metrics, has_access_log: bool) -> None:
        self._app, self._metrics, self._has_access_log = app, metrics, has_access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, given = time.monotonic(), Headers(scope=scope).get(ID_HEADERS[0], "")
        request_id = given if _GIVEN_ID.fullmatch(given) else f"req_{secrets.token_hex(16)}"
        status, is_streaming = _CLIENT_LEFT, False

        async def watched_send(message: Message) -> None:
            nonlocal status, is_streaming
            if "status" in message:
                ids = [(name.encode(), request_id.encode()) for name in ID_HEADERS]
                status, message = message["status"], {**message}
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)
            is_streaming = message.get("more_body", False)

        async def fail(error: Exception) -> None:
            if is_streaming:
                events = scope["reply_format"].failure(error)
                await send({"type": "http.response.body", "body": events})
            elif status == _CLIENT_LEFT:
                await ErrorResponse(error)(scope, receive, watched_send)

        # No layer within has anything to do in the middle of a stream, and each costs a call.
        scope["send_mid_stream"] = send
        try:
            await self._app(scope, receive, watched_send)
        except asyncio.CancelledError:  # only by the server, at the end of its drain
            with suppress(asyncio.CancelledError):  # a client that reads nothing is not waited for
                await fail(HttpError.stopped())
        except Exception as error:
            await fail(error)
        finally:
            del scope["send_mid_stream"]  # it holds the scope, and the cycle would keep the body
            route = getattr(scope.get("route"), "path", "other")  # never a client's own text
            seconds = time.monotonic() - started
            self._metrics.requests.labels(route, status).observe(seconds)
            if self._has_access_log:
                _log(scope, request_id, route, status, seconds)


def _log(scope: Scope, request_id: str, route: str, status: int, seconds: float) -> None:
    """Of all that a client sent, it shows only the ids of the request and of the session."""
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": request_id,
        "client": (scope.get("client") or [None])[0],
        "method": scope["method"],
        "route": route,
        "status": status,
        "seconds": round(seconds, 4),
    }
    if session_id := scope.get("path_params", {}).get("session_id"):
        line["session"] = session_id[:256]
    if reply := scope.get("reply_format"):
        line |= {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    with suppress(OSError):  # as on a full disk, which is no reason to stop serving
        print(json.dumps(line), file=sys.stderr, flush=True)
