"""CPU time a token with 1,000 bare streams, for each HTTP library that is installed."""

import asyncio
import time
from importlib.util import find_spec

from benchmarks.scripted_server import scripted_server
from endstop.files.descriptors import raise_open_file_limit

STREAMS, TOKENS = 1000, 64
BODY = {"stream": True, "max_tokens": TOKENS}


async def tokens_a_stream(read_stream):
    async def count():
        return b"".join([bytes(data) async for data in read_stream()]).count(b"data: {")

    return await asyncio.gather(*(count() for _ in range(STREAMS)))


async def aiohttp(url):
    from aiohttp import ClientSession, ClientTimeout, TCPConnector

    async def read_stream():
        async with client.post(url, json=BODY) as reply:
            async for data in reply.content.iter_any():
                yield data

    timeout = ClientTimeout(sock_read=600)
    async with ClientSession(connector=TCPConnector(limit=0), timeout=timeout) as client:
        return await tokens_a_stream(read_stream)


async def httpx2(url):
    from httpx2 import AsyncClient, Limits

    async def read_stream():
        async with client.stream("POST", url, json=BODY) as reply:
            async for data in reply.aiter_raw():
                yield data

    async with AsyncClient(
        limits=Limits(max_connections=None), timeout=600, trust_env=False
    ) as client:
        return await tokens_a_stream(read_stream)


async def curl_cffi(url):
    from curl_cffi import AsyncSession

    async def read_stream():
        async with client.stream("POST", url, json=BODY, timeout=600) as reply:
            async for data in reply.aiter_content():
                yield data

    async with AsyncSession(max_clients=STREAMS, trust_env=False) as client:
        return await tokens_a_stream(read_stream)


async def pyreqwest(url):
    from pyreqwest.client import ClientBuilder

    async def read_stream():
        request = client.post(url).body_json(BODY).streamed_read_buffer_limit(0)
        async with request.build_streamed() as reply:
            while (data := await reply.body_reader.read_chunk()) is not None:
                yield data

    async with ClientBuilder().no_proxy().build() as client:
        return await tokens_a_stream(read_stream)


if __name__ == "__main__":
    raise_open_file_limit()
    libraries = [
        each for each in (aiohttp, httpx2, curl_cffi, pyreqwest) if find_spec(each.__name__)
    ]
    for seconds_a_token in (0, 0.1):
        with scripted_server(seconds_a_token) as url:
            for library in libraries:
                before = time.process_time()
                assert asyncio.run(library(f"{url}/v1/completions")) == [TOKENS] * STREAMS
                cost = (time.process_time() - before) / (STREAMS * TOKENS) * 1e6
                print(f"A token every {seconds_a_token} s, {library.__name__}: {cost:.0f} µs")
