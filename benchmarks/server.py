"""`endstop serve` in front of a scripted engine: against LiteLLM's proxy, and its memory over time.

Usage: python -m benchmarks.server [streams] [memory]
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp

from benchmarks.scripted_server import scripted_server, wait_for
from benchmarks.timing import resident_mebibytes
from endstop.diagnose.probe_folder import write_probe
from testbed.install import install
from testbed.launch import HOST, free_port, running

STREAMS, TOKENS = 1000, 64
REQUESTS, AT_ONCE = 100_000, 64
KEY = "sk-benchmark-on-loopback"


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
def litellm(engine_url, folder):
    port, config = free_port(), Path(folder, "litellm.json")
    route = {
        "model": "text-completion-openai/scripted",
        "api_base": f"{engine_url}/v1",
        "api_key": "none",
    }
    config.write_text(json.dumps({"model_list": [{"model_name": "m", "litellm_params": route}]}))
    offline = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_TELEMETRY": "False",
        "LITELLM_LOG": "ERROR",
    }
    offline |= {"LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True", "LITELLM_MASTER_KEY": KEY}
    command = [
        install("litellm") / "bin/litellm",
        "--config",
        config,
        "--host",
        HOST,
        "--port",
        port,
    ]
    with running(
        [*command, "--num_workers", 1], os.environ | offline, subprocess.DEVNULL
    ) as process:
        wait_for(f"http://{HOST}:{port}/health/liveliness", process, 300)
        yield f"http://{HOST}:{port}", process


def session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=900),
        headers={"Authorization": f"Bearer {KEY}"},
    )


async def read_stream(client, url, tokens, leaves=False):
    body = {"model": "m", "prompt": "hello", "max_tokens": tokens, "stream": True, "stop": ["END"]}
    async with client.post(f"{url}/v1/completions", json=body) as reply:
        return await (reply.content.readany() if leaves else reply.read())


def text_of(stream):
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]
    return "".join(choice.get("text") or "" for event in events for choice in event["choices"])


async def tokens_a_second(url):
    async with session() as client:
        await read_stream(client, url, TOKENS)
        started = time.perf_counter()
        bodies = await asyncio.gather(*(read_stream(client, url, TOKENS) for _ in range(STREAMS)))
        seconds = time.perf_counter() - started
    assert list(map(text_of, bodies)) == ["a" * TOKENS] * STREAMS
    return STREAMS * TOKENS / seconds


def streams(folder):
    speeds = []
    for proxy in (endstop, litellm):
        with scripted_server(0.01) as engine_url, proxy(engine_url, folder) as (url, _):
            speeds.append(asyncio.run(tokens_a_second(url)))
        print(f"{proxy.__name__}: all {STREAMS:,} streams complete, {speeds[-1]:,.0f} tokens/s")
    print(f"Endstop is {speeds[0] / speeds[1]:.1f} x LiteLLM")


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
