"""JSON and server-sent events over aiohttp, with typed errors."""

import asyncio
import errno
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec

from endstop.backends.outside.http_errors import HttpErrors
from endstop.backends.outside.http_options import HttpOptions, parse_url
from endstop.contract.errors import EngineError, EngineUnavailableError, SettingError
from endstop.files.descriptors import raise_open_file_limit

_CONNECT_SECONDS, _BACKGROUND_SECONDS = 10, 2
_IDLE_SECONDS = 4  # under uvicorn's 5, so that a pooled connection is not closed as we use it
_CHECKS_A_TIMEOUT = 10
_TLS_OPTIONS = ["ca_bundle", "client_cert"]
_HEADERS = {"user-agent": "endstop", "content-type": "application/json"}
_HEADERS["accept-encoding"] = "identity"  # a proxy that compresses a stream holds its tokens back

_Sessions = AsyncGenerator[aiohttp.ClientSession, None]
_Headers = Mapping[str, str] | None


class HttpClient:
    """A pool of connections to one server. It follows no redirect, and shows no secret."""

    def __init__(self, engine: str, url: str, options: HttpOptions) -> None:
        base = parse_url("url", url)
        if base.user or base.password or base.query:
            raise SettingError("url may not hold credentials or a query. Give api_key instead.")
        self.url = str(base.with_fragment(None)).rstrip("/").removesuffix("/v1")
        self.headers, self.proxy = options.request_headers(), options.proxy_for(base)
        self.description, self._timeout = f"{engine} at {self.url}", options.timeout
        self.errors = HttpErrors(self.description, self.headers)
        self.resends = True  # whether a request is sent again if its connection closes unanswered
        self.times_refused = 0  # nothing listened, so the server's process was not running
        checks = ["url", *["proxy"] * bool(self.proxy), *_TLS_OPTIONS * (base.scheme == "https")]
        self._advice = f"Check the server, and these options: {', '.join(checks)}."
        self._tls = options.tls_context(base)
        # By event loop, and by whether it is the one that `anchor` keeps to itself.
        self._sessions: dict[tuple[asyncio.AbstractEventLoop, bool], _Sessions] = {}
        self._anchors_opened = 0
        self._background: set[asyncio.Task[None]] = set()
        # For the health check: when the server last sent anything, and all that waits for it.
        self.last_heard = 0.0
        self._awaiting_head: set[asyncio.Timeout] = set()
        self._awaiting_body: dict[aiohttp.StreamReader, asyncio.TimerHandle] = {}
        raise_open_file_limit()

    async def json(self, route: str, body: Any = None, headers: _Headers = None) -> Any:
        """GET, or POST if there is a body."""
        async with self.reply(route, body, headers) as content:
            data = await content.read()
        return self.errors.checked(self.decode(data)) if data.strip() else None

    async def optional(self, route: str, body: Any = None) -> Any:
        """The same for a route that the server may lack, which gives `None`."""
        try:
            return await self.json(route, body)
        except EngineError as error:
            if error.status in (404, 405, 501):
                return None
            raise

    async def text(self, route: str, body: Any = None) -> str:
        async with self.reply(route, body) as content:
            return (await content.read()).decode(errors="replace")

    async def events(self, route: str, body: Any) -> AsyncGenerator[Iterator[Any], None]:
        """Yield the events of each network read. Closing the generator drops the connection."""
        async with self.reply(route, body) as content:
            stream = EventStream(self)
            while data := await content.readany():
                yield stream.events_in(data)
            yield stream.events_in(b"")

    def decode(self, data: bytes) -> Any:
        try:
            return msgspec.json.decode(data)
        except ValueError:  # Python servers write NaN and Infinity, and llama.cpp broken UTF-8
            text = data.decode(errors="replace")
        try:
            return json.loads(text)
        except ValueError:
            what = f"answered with something that is not JSON: {text[:200]!r}"
            raise self.errors.rubbish(what) from None

    async def check_health(self, seconds: float) -> None:
        """Any answer will do. If the server gives none to anyone, fail all that waits on it."""
        asked = time.monotonic()
        try:
            await asyncio.wait_for(self.json("/v1/models"), seconds)
        except EngineError:
            if self.last_heard < asked:
                raise
        except TimeoutError:
            if self.last_heard < asked:
                self.time_out_all()
                raise self._timed_out() from None

    def time_out_all(self) -> None:
        for deadline in self._awaiting_head:
            if not deadline.expired():
                deadline.reschedule(0)
        for content in self._awaiting_body:
            content.set_exception(TimeoutError())

    async def anchor(self) -> int:
        """Ask something on a connection of its own, and return that connection's number.

        A restart closes every connection, so while the number stays the same there was none.
        """
        try:
            async with self.reply("/v1/models", None, anchored=True) as content:
                await content.read()
        except EngineError as error:
            if error.status is None:  # any answer will do
                raise
        return self._anchors_opened

    def post_later(self, route: str, body: Any) -> None:
        """Send a request, such as an abort, whose failure does not matter."""

        async def post() -> None:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self.json(route, body), _BACKGROUND_SECONDS)

        task = asyncio.create_task(post())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    def unavailable(self, what: str) -> EngineUnavailableError:
        return self.errors.unavailable(what)

    async def close(self) -> None:
        if pending := [task for task in self._background if not task.get_loop().is_closed()]:
            await asyncio.wait(pending)
        for anchored in (False, True):
            if sessions := self._sessions.pop((asyncio.get_running_loop(), anchored), None):
                await sessions.aclose()

    async def _session(self, anchored: bool) -> aiohttp.ClientSession:
        """A session serves one event loop, and an LLM may outlive an `asyncio.run`."""
        if (key := (asyncio.get_running_loop(), anchored)) not in self._sessions:
            self._sessions = {k: v for k, v in self._sessions.items() if not k[0].is_closed()}
            self._sessions[key] = self._open_session(anchored)
        return await anext(self._sessions[key])

    async def _open_session(self, anchored: bool) -> _Sessions:
        """A generator, since asyncio closes those when their loop ends or they are dropped."""

        async def count(*_: object) -> None:
            self._anchors_opened += 1

        trace = aiohttp.TraceConfig()
        trace.on_connection_create_end.append(count)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[trace] if anchored else None,
        ) as session:
            while True:
                yield session

    async def _send(
        self, route: str, data: bytes | None, headers: _Headers, anchored: bool
    ) -> aiohttp.ClientResponse:
        session, url = await self._session(anchored), self.url + route
        method = "GET" if data is None else "POST"
        # As request headers, not the session's, which aiohttp would also send to a proxy.
        options: dict[str, Any] = {"headers": {**_HEADERS, **(headers or {}), **self.headers}}
        options["proxy"] = self.proxy
        async with asyncio.timeout(self._timeout) as deadline:
            self._awaiting_head.add(deadline)
            try:
                return await session.request(
                    method, url, data=data, allow_redirects=False, **options
                )
            finally:
                self._awaiting_head.discard(deadline)

    @asynccontextmanager
    async def reply(
        self, route: str, body: Any, headers: _Headers = None, anchored: bool = False
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """The body of a request that succeeded. Leaving before its end drops the connection."""
        try:
            data = None if body is None else msgspec.json.encode(body)
        except TypeError as error:
            raise SettingError(f"extra is not JSON: {error}.") from None
        try:
            response, closed = None, (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError)
            with suppress(*closed if self.resends or data is None else ()):
                response = await self._send(route, data, headers, anchored)
            if response is None or response.status == 408:
                # The server had just closed a pooled connection, as llama.cpp does after a stream.
                response = await self._send(route, data, headers, anchored)
            self.last_heard = time.monotonic()
            self._watch(response.content)
            try:
                if response.status >= 300:
                    raise self.errors.refusal(response, await response.content.read())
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
            self.times_refused += getattr(error, "errno", None) == errno.ECONNREFUSED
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


class EventStream:
    """Finds the server-sent events in a reply's body, however the network cuts it."""

    DONE = object()  # stands for the closing `[DONE]`

    def __init__(self, http: HttpClient, shows_done: bool = False) -> None:
        self._http, self._shows_done, self._pending = http, shows_done, b""

    def events_in(self, data: bytes) -> Iterator[Any]:
        """Those that one read completes. The body's end is an empty read.

        One at a time: a list of thousands would set off the garbage collector.
        """
        http = self._http
        http.last_heard = time.monotonic()
        lines = (self._pending + data).split(b"\n")
        self._pending = lines.pop()
        for line in lines:
            if not line:
                continue
            if line.startswith((b"data: {", b"data:{")):
                yield http.errors.checked(http.decode(line[5:]))
            elif self._shows_done and line.startswith((b"data: [DONE]", b"data:[DONE]")):
                yield self.DONE
        # A server may ignore `stream`, as vLLM 0.18 does.
        if not data and self._pending.startswith(b"{"):
            yield http.errors.checked(http.decode(self._pending))


async def skip_the_rest(content: aiohttp.StreamReader) -> None:
    """A reply that is read to its end frees its connection."""
    with suppress(aiohttp.ClientError, OSError):
        while await content.readany():
            pass
