"""JSON and server-sent events over aiohttp, with typed errors."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec

from endstop.backends.outside.http_options import HttpOptions, parse_url
from endstop.contract.errors import EngineError, EngineUnavailableError, SettingError
from endstop.files.descriptors import raise_open_file_limit

_CONNECT_SECONDS, _BACKGROUND_SECONDS = 10, 2
_IDLE_SECONDS = 4  # under uvicorn's 5, so that a pooled connection is not closed as we use it
_LONGEST_MESSAGE = 1000
_CHECKS_A_TIMEOUT = 10
_TLS_OPTIONS = ["ca_bundle", "client_cert"]
_SHORTEST_SECRET = 6  # masking a header value such as "1" would garble messages
_HEADERS = {"user-agent": "endstop", "content-type": "application/json"}
_HEADERS["accept-encoding"] = "identity"  # a proxy that compresses a stream holds its tokens back
_HINTS = {401: " (Give api_key, or set ENDSTOP_API_KEY.)", 404: " (Is that the right backend?)"}
_HINTS[407] = " (That is the proxy. Check its user and password.)"

_Sessions = AsyncGenerator[aiohttp.ClientSession, None]


class HttpClient:
    """A pool of connections to one server. It follows no redirect, and shows no secret."""

    def __init__(self, engine: str, url: str, options: HttpOptions) -> None:
        base = parse_url("url", url)
        if base.user or base.password or base.query:
            raise SettingError("url may not hold credentials or a query. Give api_key instead.")
        self.url = str(base.with_fragment(None)).rstrip("/").removesuffix("/v1")
        self.headers, self.proxy = options.request_headers(), options.proxy_for(base)
        self._name, self._timeout = f"{engine} at {self.url}", options.timeout
        checks = ["url", *["proxy"] * bool(self.proxy), *_TLS_OPTIONS * (base.scheme == "https")]
        self._advice = f"Check the server, and these options: {', '.join(checks)}."
        self._tls = options.tls_context(base)
        self._sessions: dict[asyncio.AbstractEventLoop, _Sessions] = {}
        self._background: set[asyncio.Task[None]] = set()
        # For the health check: when the server last sent anything, and all that waits for it.
        self._last_heard = 0.0
        self._awaiting_head: set[asyncio.Timeout] = set()
        self._awaiting_body: dict[aiohttp.StreamReader, asyncio.TimerHandle] = {}
        raise_open_file_limit()

    async def json(self, route: str, body: Any = None) -> Any:
        """GET, or POST if there is a body."""
        async with self._reply(route, body) as content:
            data = await content.read()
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
        async with self._reply(route, body) as content:
            pending = b""
            while data := await content.readany():
                self._last_heard = time.monotonic()
                *lines, pending = (pending + data).split(b"\n")
                yield self._events_in(lines)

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
        try:
            await asyncio.wait_for(self.json("/v1/models"), seconds)
        except EngineError:
            if self._last_heard < asked:
                raise
        except TimeoutError:
            if self._last_heard < asked:
                for deadline in self._awaiting_head:
                    if not deadline.expired():
                        deadline.reschedule(0)
                for content in self._awaiting_body:
                    content.set_exception(TimeoutError())
                raise self._timed_out() from None

    def post_later(self, route: str, body: Any) -> None:
        """Send a request, such as an abort, whose failure does not matter."""

        async def post() -> None:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self.json(route, body), _BACKGROUND_SECONDS)

        task = asyncio.create_task(post())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    def unavailable(self, what: str) -> EngineUnavailableError:
        return EngineUnavailableError(self._safe(f"{self._name} {what}"))

    async def close(self) -> None:
        if pending := [task for task in self._background if not task.get_loop().is_closed()]:
            await asyncio.wait(pending)
        if sessions := self._sessions.pop(asyncio.get_running_loop(), None):
            await sessions.aclose()

    async def _session(self) -> aiohttp.ClientSession:
        """A session serves one event loop, and an LLM may outlive an `asyncio.run`."""
        if (loop := asyncio.get_running_loop()) not in self._sessions:
            self._sessions = {k: v for k, v in self._sessions.items() if not k.is_closed()}
            self._sessions[loop] = self._open_session()
        return await anext(self._sessions[loop])

    async def _open_session(self) -> _Sessions:
        """A generator, since asyncio closes those when their loop ends or they are dropped."""
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as session:
            while True:
                yield session

    async def _send(self, route: str, data: bytes | None) -> aiohttp.ClientResponse:
        session, url = await self._session(), self.url + route
        method = "GET" if data is None else "POST"
        # As request headers, not the session's, which aiohttp would also send to a proxy.
        options: dict[str, Any] = {"headers": _HEADERS | self.headers, "proxy": self.proxy}
        async with asyncio.timeout(self._timeout) as deadline:
            self._awaiting_head.add(deadline)
            try:
                return await session.request(
                    method, url, data=data, allow_redirects=False, **options
                )
            finally:
                self._awaiting_head.discard(deadline)

    @asynccontextmanager
    async def _reply(self, route: str, body: Any) -> AsyncIterator[aiohttp.StreamReader]:
        """The body of a request that succeeded. Leaving before its end drops the connection."""
        try:
            data = None if body is None else msgspec.json.encode(body)
        except TypeError as error:
            raise SettingError(f"extra is not JSON: {error}.") from None
        try:
            response = None
            with suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                response = await self._send(route, data)
            if response is None or response.status == 408:
                # The server had just closed a pooled connection, as llama.cpp does after a stream.
                response = await self._send(route, data)
            self._last_heard = time.monotonic()
            self._watch(response.content)
            try:
                if response.status >= 300:
                    raise await self._refusal(response)
                yield response.content
            finally:
                self._awaiting_body.pop(response.content).cancel()
                response.release()
        except TimeoutError:
            raise self._timed_out() from None
        except aiohttp.ClientResponseError as error:  # its own text may have the proxy's password
            is_proxy = isinstance(error, aiohttp.ClientHttpProxyError)
            cause = f"the proxy answered {error.status}" if is_proxy else "its reply is not HTTP"
            raise self.unavailable(f"cannot be reached: {cause}. {self._advice}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise self.unavailable(f"cannot be reached: {error}. {self._advice}") from None

    def _watch(self, content: aiohttp.StreamReader, seen: int = -1, quiet: int = 0) -> None:
        """Fail a body that is silent for the timeout. aiohttp's `sock_read` would do it with a
        new timer at each read, which costs a quarter of a slow stream's CPU."""
        quiet = quiet + 1 if content.total_bytes == seen else 0
        if quiet == _CHECKS_A_TIMEOUT:
            content.set_exception(TimeoutError())
        self._awaiting_body[content] = asyncio.get_running_loop().call_later(
            self._timeout / _CHECKS_A_TIMEOUT, self._watch, content, content.total_bytes, quiet
        )

    def _timed_out(self) -> EngineUnavailableError:
        return self.unavailable("did not answer in time. Check its log, or raise timeout.")

    async def _refusal(self, response: aiohttp.ClientResponse) -> EngineError:
        text = (await response.content.read()).decode(errors="replace")
        with suppress(ValueError):
            text = _message_in(json.loads(text)) or text
        failure = self._error(response.status, text)
        if isinstance(failure, EngineUnavailableError):
            with suppress(ValueError):
                failure.retry_after = float(response.headers.get("retry-after", ""))
        return failure

    def _checked(self, reply: Any) -> Any:
        """An error that comes after the headers has its status in the body."""
        if _is_error(reply):
            details = reply["error"] if isinstance(reply.get("error"), dict) else reply
            status = details.get("code")
            raise self._error(status if isinstance(status, int) else 500, _message_in(reply))
        return reply

    def _error(self, status: int, message: str) -> EngineError:
        transient = status in (408, 429) or (status >= 500 and status != 501)
        kind = EngineUnavailableError if transient else EngineError
        text = self._safe(f"{self._name} answered {status}: {message.strip()}")
        error = kind(text + _HINTS.get(status, ""))
        error.status = status
        return error

    def _safe(self, message: str) -> str:
        for name, value in self.headers.items():
            if len(value) >= _SHORTEST_SECRET:
                message = message.replace(value.removeprefix("Bearer "), f"[{name}]")
        return message[:_LONGEST_MESSAGE]


def _is_error(reply: Any) -> bool:
    return isinstance(reply, dict) and bool(reply.get("error") or reply.get("object") == "error")


def _message_in(reply: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(reply, dict) and reply.get(key):
            return _message_in(reply[key])
    return str(reply)
