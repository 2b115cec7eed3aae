"""`endstop serve` in front of a scripted engine: its CPU a token, and its memory over time.

The peer is vllm-router, which forwards a stream's bytes without reading them.

Usage: python -m benchmarks.server [streams] [memory]
"""

import asyncio
import json
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.scripted_server import scripted_server, wait_for
from benchmarks.timing import cpu_seconds, resident_mebibytes
from endstop.diagnose.probe_folder import write_probe
from endstop.files.descriptors import raise_open_file_limit
from testbed.launch import HOST, free_port, running, serve

LOADS = [(1000, 0.01), (500, 0.05)]  # streams at once, and the engine's seconds a token
TOKENS, REPEATS, TARGET = 64, 5, 2
REQUESTS, AT_ONCE = 100_000, 64


class Run(NamedTuple):
    cpu_microseconds_a_token: float
    # Above 1, the gateway or this client fell behind, and several tokens shared one's work.
    tokens_an_event: float
    tokens_a_read: float


@contextmanager
def endstop(engine_url, folder):
    port = free_port()
    command = [sys.executable, "-m", "endstop", "serve", write_probe(folder), "--port", port]
    with running(
        [*command, "--backend=vllm", f"--url={engine_url}", "--served-model-name=m"]
    ) as process:
        wait_for(f"http://{HOST}:{port}/health", process)
        yield f"http://{HOST}:{port}", process


@contextmanager
def vllm_router(engine_url, folder):
    arguments, started = [engine_url, "--log-level=error"], []
    log = Path(folder, "router.log")
    with serve("vllm-router", folder, arguments=arguments, log=log, started=started) as url:
        yield url, started[0]


def session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=120)
    )


async def read_stream(client, url, tokens, leaves=False):
    """The bytes of each read."""
    body = {"model": "m", "prompt": "hello", "max_tokens": tokens, "stream": True, "stop": ["END"]}
    async with client.post(f"{url}/v1/completions", json=body) as reply:
        if leaves:
            return [await reply.content.readany()]
        return [data async for data in reply.content.iter_any()]


def texts_of(reads):
    """The text of each event."""
    lines = b"".join(reads).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return [choice["text"] for event in events for choice in event["choices"]]


async def run_streams(url, process, count):
    async with session() as client:
        await read_stream(client, url, 2)
        before = cpu_seconds(process.pid)
        replies = await asyncio.gather(*(read_stream(client, url, TOKENS) for _ in range(count)))
        seconds = cpu_seconds(process.pid) - before
    texts, tokens = list(map(texts_of, replies)), count * TOKENS
    assert ["".join(each) for each in texts] == ["a" * TOKENS] * count
    events, reads = sum(map(len, texts)), sum(map(len, replies))
    return Run(seconds / tokens * 1e6, tokens / events, tokens / reads)


def median_runs(gateways, count):
    """Of each gateway, after a round that is not counted. They take turns, since machines drift."""
    rounds = [
        [asyncio.run(run_streams(url, process, count)) for url, process in gateways]
        for _ in range(1 + REPEATS)
    ]
    by_gateway = zip(*rounds[1:], strict=True)
    return [Run(*map(statistics.median, zip(*runs, strict=True))) for runs in by_gateway]


def streams(folder):
    raise_open_file_limit()  # the router and the engine inherit it
    for count, pace in LOADS:
        with (
            scripted_server(pace) as engine_url,
            endstop(engine_url, folder) as ours,
            vllm_router(engine_url, folder) as theirs,
        ):
            runs = median_runs([ours, theirs], count)
        print(f"{count:,} streams of {TOKENS} tokens, one every {pace * 1000:g} ms, all complete")
        for name, run in zip(("Endstop", "vllm-router"), runs, strict=True):
            print(
                f"  {name}: {run.cpu_microseconds_a_token:.1f} µs of CPU a token, with "
                f"{run.tokens_an_event:.2f} tokens an event and {run.tokens_a_read:.2f} a read"
            )
        if any(run.tokens_a_read > 1.1 for run in runs):
            print("  Several tokens in an event or a read mean falling behind, which costs less.")
        ratio = runs[0].cpu_microseconds_a_token / runs[1].cpu_microseconds_a_token
        print(f"  Endstop takes {ratio:.2f} x vllm-router's CPU (target: at most {TARGET})")


async def churn(url, process):
    numbers = iter(range(1, REQUESTS + 1))

    async def worker(client):
        for number in numbers:
            leaves = number % 10 == 0
            await read_stream(client, url, 1000 if leaves else 2, leaves)
            if number % (REQUESTS // 5) == 0:
                print(f"{number:7,} requests: {resident_mebibytes(process.pid)} MiB resident")

    async with session() as client:
        await asyncio.gather(*(worker(client) for _ in range(AT_ONCE)))


def memory(folder):
    with scripted_server(0.005) as engine_url, endstop(engine_url, folder) as (url, process):
        asyncio.run(churn(url, process))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["streams", "memory"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"streams": streams, "memory": memory}[name](scratch)
