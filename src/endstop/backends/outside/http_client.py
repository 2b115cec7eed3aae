"""A pooled HTTP client that speaks JSON and server-sent events, and raises typed errors."""

import asyncio
import json
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import msgspec

from endstop.backends.outside.http_socket import HttpSocket
from endstop.backends.outside.origin import Origin
from endstop.contract.errors import EngineError, EngineUnavailableError, SettingError

_FAREWELL_SECONDS = 2
_LONGEST_MESSAGE = 1000
_HINTS = {401: " (Give api_key, or set ENDSTOP_API_KEY.)", 404: " (Is that the right backend?)"}


class HttpClient:
    def __init__(self, engine: str, url: str, api_key: str | None, timeout: float) -> None:
        api_key = (api_key or os.environ.get("ENDSTOP_API_KEY", "")).strip()
        self.has_api_key = bool(api_key)
        self._origin = Origin(url, api_key)
        self.url = self._origin.url
        self._name = f"{engine} at {self.url}"
        self._api_key = api_key
        self._timeout = timeout
        self._farewells: set[asyncio.Task[None]] = set()

    async def json(self, route: str, body: Any = None) -> Any:
        """GET, or POST if there is a body."""
        async with self._reply(route, body) as socket:
            data = await socket.read_body()
        return self._checked(self._decode(data)) if data.strip() else None

    async def optional(self, route: str, body: Any = None) -> Any:
        """The same for a route that the server may lack, which gives `None`."""
        try:
            return await self.json(route, body)
        except EngineError as error:
            if error.status in (404, 405, 501):
                return None
            raise

    async def events(self, route: str, body: Any) -> AsyncGenerator[Iterator[Any], None]:
        """Yield the events of each network read. Closing the generator drops the connection."""
        async with self._reply(route, body) as socket:
            pending = b""
            while (data := socket.take()) is not None:
                if data:
                    *lines, pending = (pending + data).split(b"\n")
                    yield self._events_in(lines)
                else:
                    await socket.arrival()

    def _events_in(self, lines: list[bytes]) -> Iterator[Any]:
        """One at a time: a list of thousands would set off the garbage collector."""
        for line in lines:
            if line.startswith((b"data: {", b"data:{")):
                event = self._decode(line[5:])
                yield self._checked(event) if b'"error"' in line else event

    def _decode(self, data: bytes) -> Any:
        try:
            return msgspec.json.decode(data)
        except ValueError:  # Python servers write NaN and Infinity, and llama.cpp broken UTF-8
            text = data.decode(errors="replace")
        try:
            return json.loads(text)
        except ValueError:
            message = f"{self._name} answered with something that is not JSON: {text[:200]!r}"
            raise EngineError(self._safe(message)) from None

    async def check_health(self, seconds: float) -> None:
        """Any answer will do. If the server gives none to anyone, fail all that waits on it."""
        asked = time.monotonic()
        with self._typed_errors():
            try:
                socket = await self._origin.send("/v1/models", None, seconds)
                try:
                    await socket.read_body()
                finally:
                    self._origin.release(socket)
            except TimeoutError:
                if not self._origin.has_answered_since(asked):
                    self._origin.drop_connections(TimeoutError())
                    raise

    def post_later(self, route: str, body: Any) -> None:
        """Send a farewell, such as an abort, whose failure does not matter."""

        async def post() -> None:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self.json(route, body), _FAREWELL_SECONDS)

        task = asyncio.create_task(post())
        self._farewells.add(task)
        task.add_done_callback(self._farewells.discard)

    def unavailable(self, what: str) -> EngineUnavailableError:
        return EngineUnavailableError(self._safe(f"{self._name} {what}"))

    async def close(self) -> None:
        if pending := [task for task in self._farewells if not task.get_loop().is_closed()]:
            await asyncio.wait(pending)
        self._origin.drop_connections(OSError("the client was closed"))

    @asynccontextmanager
    async def _reply(self, route: str, body: Any) -> AsyncIterator[HttpSocket]:
        """The socket of a request that succeeded, with the body still to read."""
        try:
            data = None if body is None else msgspec.json.encode(body)
        except TypeError as error:
            raise SettingError(f"extra is not JSON: {error}.") from None
        with self._typed_errors():
            socket = await self._origin.send(route, data, self._timeout)
            try:
                if socket.status >= 300:
                    raise await self._refusal(socket)
                yield socket
            finally:
                self._origin.release(socket)

    @contextmanager
    def _typed_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise self.unavailable("did not answer in time.") from None
        except OSError as error:
            raise self.unavailable(f"cannot be reached: {error}") from None

    async def _refusal(self, socket: HttpSocket) -> EngineError:
        text = (await socket.read_body()).decode(errors="replace")
        with suppress(ValueError):
            text = _message_in(json.loads(text)) or text
        failure = self._error(socket.status, text)
        if isinstance(failure, EngineUnavailableError):
            with suppress(ValueError):
                failure.retry_after = float(socket.headers.get(b"retry-after", b""))
        return failure

    def _checked(self, reply: Any) -> Any:
        """An error that comes after the headers has its status in the body."""
        if _is_error(reply):
            details = reply["error"] if isinstance(reply.get("error"), dict) else reply
            status = details.get("code")
            raise self._error(status if isinstance(status, int) else 500, _message_in(reply))
        return reply

    def _error(self, status: int, message: str) -> EngineError:
        passing = status in (408, 429) or (status >= 500 and status != 501)
        kind = EngineUnavailableError if passing else EngineError
        error = kind(
            self._safe(f"{self._name} answered {status}: {message.strip()}")
            + _HINTS.get(status, "")
        )
        error.status = status
        return error

    def _safe(self, message: str) -> str:
        message = message.replace(self._api_key, "[API key]") if self._api_key else message
        return message[:_LONGEST_MESSAGE]


def _is_error(reply: Any) -> bool:
    return isinstance(reply, dict) and bool(reply.get("error") or reply.get("object") == "error")


def _message_in(reply: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(reply, dict) and reply.get(key):
            return _message_in(reply[key])
    return str(reply)
