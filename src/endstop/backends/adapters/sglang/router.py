"""What can be learnt of the SGLang workers behind a router, which hides their flags."""

import asyncio
import ipaddress
import re
from contextlib import suppress
from typing import Any

from yarl import URL

from endstop.backends.adapters.sglang.dialects import FLAGS
from endstop.backends.outside.http_client import HttpClient
from endstop.backends.outside.http_options import HttpOptions
from endstop.contract.errors import EndstopError

_WORKER_SECONDS = 5


async def common_info(
    router_url: str, workers: list[dict[str, Any]], options: HttpOptions
) -> dict[str, Any]:
    """Their /server_info, if every worker answers and they agree. Else only what holds for all."""
    infos = await asyncio.gather(*(_info(router_url, each, options) for each in workers))
    if not (infos and all(infos)):
        return {}
    lengths = [info["max_req_input_len"] for info in infos if info.get("max_req_input_len")]
    agree = all(info.get(name) == infos[0].get(name) for info in infos for name in FLAGS)
    return (infos[0] if agree else {}) | {"max_req_input_len": min(lengths, default=None)}


async def _info(router_url: str, worker: dict[str, Any], options: HttpOptions) -> dict[str, Any]:
    url = re.sub(r"@\d+$", "", str(worker.get("url")))  # a data-parallel rank
    with suppress(EndstopError, TimeoutError):
        client = HttpClient("sglang", url, options)
        if _is_loopback(client.url) and not _is_loopback(router_url):
            return {}  # that address means the router's machine, not ours
        client.headers.clear()  # the user gave their key for the router's URL alone
        try:
            async with asyncio.timeout(_WORKER_SECONDS):
                info = await client.optional("/server_info")
                info = info or await client.optional("/get_server_info")
                return info if isinstance(info, dict) else {}
        finally:
            await client.close()
    return {}


def _is_loopback(url: str) -> bool:
    host = URL(url).host or ""
    with suppress(ValueError):
        return (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    return host == "localhost"
