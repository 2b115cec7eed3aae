"""Asking a router's workers for what the router does not pass on."""

import asyncio
import ipaddress
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from yarl import URL

from endstop.backends.outside.http_client import HttpClient
from endstop.backends.outside.http_options import HttpOptions
from endstop.contract.errors import EndstopError

_WORKER_SECONDS = 5
_T = TypeVar("_T")


async def ask_workers(
    router_url: str,
    workers: list[dict[str, Any]],
    options: HttpOptions,
    ask: Callable[[HttpClient], Awaitable[_T]],
) -> list[_T | None]:
    """Each one's answer, or `None` if it gives none or cannot be reached from here."""

    async def answer(worker: dict[str, Any]) -> _T | None:
        url = re.sub(r"@\d+$", "", str(worker.get("url")))  # a data-parallel rank
        with suppress(EndstopError, TimeoutError):
            client = HttpClient("worker", url, options)
            if _is_loopback(client.url) and not _is_loopback(router_url):
                return None  # that address means the router's machine, not ours
            client.headers.clear()  # the user gave their key for the router's URL alone
            try:
                async with asyncio.timeout(_WORKER_SECONDS):
                    return await ask(client)
            finally:
                await client.close()
        return None

    return await asyncio.gather(*map(answer, workers))


def _is_loopback(url: str) -> bool:
    host = URL(url).host or ""
    with suppress(ValueError):
        return (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    return host == "localhost"
