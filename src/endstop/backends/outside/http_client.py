"""A pooled HTTP client that speaks JSON and server-sent events, and raises typed errors."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from endstop.contract.errors import EngineError, EngineUnavailableError, SettingError

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 4  # under uvicorn's 5, so that a pooled connection is not closed as we use it
_FAREWELL_SECONDS = 2
_LONGEST_MESSAGE = 1000


class HttpClient:
    def __init__(self, engine: str, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parsed = URL(url if "://" in url else f"http://{url}")
        except ValueError:
            parsed = URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise SettingError("url should look like http://host:port.")
        if parsed.user or parsed.password or parsed.query:
            raise SettingError("url may not hold credentials or a query. Give api_key instead.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SettingError("The API key has a character that a header cannot hold.")
        self.url = str(parsed).rstrip("/").removesuffix("/v1")
        self._name = f"{engine} at {self.url}"
        self._api_key = api_key
        self._timeout = timeout
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}
        self._farewells: set[asyncio.Task[None]] = set()

    async def json(self, route: str, body: Any = None) -> Any:
        """GET, or POST if there is a body."""
        with self._typed_errors():
            async with asyncio.timeout(self._timeout), await self._send(route, body) as response:
                data = await response.read()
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
        with self._typed_errors():
            async with asyncio.timeout(self._timeout):
                response = await self._send(route, body)
            pending, content = b"", response.content
            watchdog = _Watchdog(content, self._timeout)
            try:
                while data := await content.readany():
                    *lines, pending = (pending + data).split(b"\n")
                    yield self._events_in(lines)
            finally:
                watchdog.timer.cancel()
                response.release()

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
        while self._sessions:
            with suppress(RuntimeError):  # its loop has closed
                await self._sessions.popitem()[1].close()

    async def _send(self, route: str, body: Any) -> aiohttp.ClientResponse:
        try:
            data = None if body is None else msgspec.json.encode(body)
        except TypeError as error:
            raise SettingError(f"extra is not JSON: {error}.") from None
        response = await self._session().request(
            "GET" if body is None else "POST", self.url + route, data=data, allow_redirects=False
        )
        if response.status < 300:
            return response
        async with response:
            text = (await response.read()).decode(errors="replace")
        with suppress(ValueError):
            text = _message_in(json.loads(text)) or text
        failure = self._error(response.status, text)
        if isinstance(failure, EngineUnavailableError):
            with suppress(ValueError):
                failure.retry_after = float(response.headers.get("Retry-After", ""))
        raise failure

    def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
            if self._api_key:
                headers["Authorization"] = f"Bearer {self._api_key}"
            self._sessions[loop] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
                headers=headers,
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
                read_bufsize=1 << 20,
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._sessions[loop]

    def _checked(self, reply: Any) -> Any:
        """An error that comes after the headers has its status in the body."""
        if _is_error(reply):
            details = reply["error"] if isinstance(reply.get("error"), dict) else reply
            status = details.get("code")
            raise self._error(status if isinstance(status, int) else 500, _message_in(reply))
        return reply

    def _error(self, status: int, message: str) -> EngineError:
        hint = " Give api_key, or set ENDSTOP_API_KEY." if status == 401 else ""
        passing = status in (408, 429) or (status >= 500 and status != 501)
        kind = EngineUnavailableError if passing else EngineError
        error = kind(self._safe(f"{self._name} answered {status}: {message.strip()}") + hint)
        error.status = status
        return error

    def _safe(self, message: str) -> str:
        message = message.replace(self._api_key, "[API key]") if self._api_key else message
        return message[:_LONGEST_MESSAGE]

    @contextmanager
    def _typed_errors(self) -> Iterator[None]:
        # `from None`: aiohttp's errors hold the request's headers, and so the key.
        try:
            yield
        except TimeoutError:
            raise self.unavailable("did not answer in time.") from None
        except (aiohttp.ClientError, OSError) as error:
            cause = getattr(error, "message", None) or error
            raise self.unavailable(f"cannot be reached: {cause}") from None


class _Watchdog:
    """Fails a stream that falls silent. aiohttp's own read time-out sets a timer for each token."""

    def __init__(self, content: aiohttp.StreamReader, seconds: float) -> None:
        self._content, self._seconds = content, seconds
        self._look(-1)

    def _look(self, bytes_before: int) -> None:
        received = self._content.total_bytes
        if received == bytes_before:
            self._content.set_exception(TimeoutError())
        else:
            self.timer = asyncio.get_running_loop().call_later(self._seconds, self._look, received)


def _is_error(reply: Any) -> bool:
    return isinstance(reply, dict) and bool(reply.get("error") or reply.get("object") == "error")


def _message_in(reply: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(reply, dict) and reply.get(key):
            return _message_in(reply[key])
    return str(reply)
