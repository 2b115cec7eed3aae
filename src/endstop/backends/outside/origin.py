"""A server's address, and the connections that are open to it."""

import asyncio
import re
import ssl
import time
from collections import deque
from contextlib import suppress
from urllib.parse import quote, urlsplit

from endstop.backends.outside.http_socket import HttpSocket
from endstop.contract.errors import SettingError
from endstop.files.descriptors import raise_open_file_limit

_HOST = re.compile(r"[\w.:%-]+")
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 4  # under uvicorn's 5, so that a pooled connection is not closed as we use it


class Origin:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            self._host = ""
        if not _HOST.fullmatch(self._host) or parts.scheme not in ("http", "https"):
            raise SettingError("url should look like http://host:port.")
        if parts.username or parts.password or parts.query:
            raise SettingError("url may not hold credentials or a query. Give api_key instead.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SettingError("The API key has a character that a header cannot hold.")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._port = port or (443 if self._tls else 80)
        self._path = quote(parts.path, safe="/%:@=").rstrip("/").removesuffix("/v1")
        authority = f"[{self._host}]" if ":" in self._host else self._host
        authority += f":{port}" if port else ""
        self.url = f"{parts.scheme}://{authority}{self._path}"
        self._headers = (
            f"Host: {authority}\r\nUser-Agent: endstop\r\nAccept: */*\r\n"
            "Accept-Encoding: identity\r\nContent-Type: application/json\r\n"
        ) + (f"Authorization: Bearer {api_key}\r\n" if api_key else "")
        self._idle: deque[HttpSocket] = deque()  # oldest first
        self._busy: set[HttpSocket] = set()
        raise_open_file_limit()

    async def send(self, route: str, body: bytes | None, silent_seconds: float) -> HttpSocket:
        """GET, or POST if there is a body. `release` the socket when done with its reply."""
        head = f"{'GET' if body is None else 'POST'} {self._path}{route} HTTP/1.1\r\n"
        head += self._headers + ("" if body is None else f"Content-Length: {len(body)}\r\n")
        request = f"{head}\r\n".encode() + (body or b"")
        if socket := self._idle_socket():
            # A server may close it just then: llama.cpp does after each stream, without saying so.
            with suppress(ConnectionError):
                return await self._send_on(socket, request, silent_seconds)
        return await self._send_on(await self._new_socket(), request, silent_seconds)

    def release(self, socket: HttpSocket) -> None:
        """A reply that has not ended costs its connection, which aborts it on the server."""
        self._busy.discard(socket)
        if socket.is_reusable:
            self._idle.append(socket)
        else:
            socket.drop()

    def has_answered_since(self, moment: float) -> bool:
        return any(each.status and each.last_heard > moment for each in [*self._idle, *self._busy])

    def drop_connections(self, cause: OSError) -> None:
        for socket in [*self._idle, *self._busy]:
            socket.drop(cause)
        self._idle.clear()

    async def _send_on(self, socket: HttpSocket, request: bytes, seconds: float) -> HttpSocket:
        self._busy.add(socket)
        try:
            await socket.send(request, seconds)
        except BaseException:
            self.release(socket)
            raise
        return socket

    def _idle_socket(self) -> HttpSocket | None:
        oldest_usable = time.monotonic() - _IDLE_SECONDS
        while self._idle and self._idle[0].last_heard < oldest_usable:
            self._idle.popleft().drop()
        while self._idle:
            socket = self._idle.pop()
            if socket.is_reusable and socket.loop is asyncio.get_running_loop():
                return socket
            socket.drop()
        return None

    async def _new_socket(self) -> HttpSocket:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, socket = await loop.create_connection(
                HttpSocket, self._host, self._port, ssl=self._tls
            )
        return socket
