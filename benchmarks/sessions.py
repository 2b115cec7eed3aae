"""Sessions on `endstop serve --sessions`, in front of a scripted engine.

Usage: python -m benchmarks.sessions [load] [turns]
"""

import asyncio
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import msgspec

from benchmarks.scripted_server import scripted_server
from benchmarks.timing import cpu_seconds, resident_mebibytes
from tests.support.dialects import ROUTES, body_of, messages_in, user
from tests.support.families import TEMPLATES
from tests.support.models import smol_folder
from tests.support.served import served

SESSIONS, TURNS, ROUNDS, TOKENS, CHATS = 1000, 20, 2, 16, 8
QUESTION = "Here is what the tool found, which is a few lines of text. " * 5


@contextmanager
def endstop(folder):
    template = f"--chat-template=@{TEMPLATES / 'qwen3.jinja'}"
    with scripted_server(0.002, 1 << 17) as engine_url:
        flags = ["--backend=vllm", f"--url={engine_url}", f"--sessions={folder}/sessions.db"]
        flags += [template, "--admin-key=sesame", "--option=engine_logprobs_mode=raw"]
        with served(smol_folder(), *flags) as server:
            yield server


def client_of(server):
    return aiohttp.ClientSession(
        server.url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=900),
        headers={"x-api-key": "sesame", "content-type": "application/json"},
        raise_for_status=True,
    )


async def take_a_turn(client, prefix, messages, number):
    """The dialect changes with each turn, and every other is streamed. Returns the body's size."""
    dialect = list(ROUTES)[number % 3]
    messages.append(user(f"{number} {QUESTION}"))
    body = body_of(dialect, messages, max_tokens=TOKENS, stream=number % 2 == 0)
    async with client.post(
        prefix + ROUTES[dialect], data=(data := msgspec.json.encode(body))
    ) as reply:
        messages += messages_in(dialect, await reply.text())
    return len(data)


async def post(client, route, body):
    async with client.post(route, json=body):
        pass


async def one_round(client, step):
    """Any call that fails ends the benchmark."""
    answered, halfway = 0, asyncio.Event()

    async def agent(name):
        nonlocal answered
        messages = [{"role": "system", "content": f"You are agent {name}."}]
        for number in range(TURNS):
            await take_a_turn(client, f"/sessions/{name}", messages, number)
            if (answered := answered + 1) == SESSIONS * TURNS // 2:
                halfway.set()

    async def trainer():
        await halfway.wait()
        await post(client, "/pause", {})
        await post(client, "/update_weights", {"weight_dir": f"/step/{step}", "version": step})
        await asyncio.sleep(2)
        await post(client, "/resume", {})

    await asyncio.gather(trainer(), *(agent(f"{step}-{number}") for number in range(SESSIONS)))


async def check_round(client, step):
    """Each session is one trajectory, and each version's tokens have that version's logprob."""
    tokens = Counter()
    for number in range(SESSIONS):
        async with client.get(f"/sessions/{step}-{number}") as reply:
            [found] = (await reply.json())["trajectories"]
        assert (len(found["turns"]), sum(found["loss_mask"])) == (TURNS, TURNS * TOKENS)
        for each in found["weight_versions"]:
            logprobs = found["logprobs"][each["start"] : each["end"]]
            assert set(logprobs) == {-2.0 - int(each["version"])}
            tokens[each["version"]] += len(logprobs)
    assert tokens.total() == SESSIONS * TURNS * TOKENS
    return dict(tokens)


async def load(server, folder):
    async with client_of(server) as client:
        await post(client, "/update_weights", {"weight_dir": "/step/0", "version": 0})
        for step in range(1, ROUNDS + 1):
            started = time.perf_counter()
            await one_round(client, step)
            rate = SESSIONS * TURNS / (time.perf_counter() - started)
            stored = sum(each.stat().st_size for each in Path(folder).iterdir()) >> 20
            print(
                f"{step * SESSIONS:,} sessions: no failed call, {rate:.0f} calls/s, "
                f"{resident_mebibytes(server.process.pid)} MiB resident, {stored} MiB stored; "
                f"tokens by version {await check_round(client, step)}"
            )


async def turns(server, folder):
    """Twelve turns around each point, in several chats, with and without a session."""
    points, window = (20, 200), range(-6, 6)
    costs = Counter()
    async with client_of(server) as client:
        for chat in range(CHATS):
            for prefix in (f"/sessions/{chat}", ""):
                messages = []
                for number in range(points[-1] + window.stop):
                    before = cpu_seconds(server.process.pid)
                    size = await take_a_turn(client, prefix, messages, number)
                    for point in (each for each in points if number - each in window):
                        costs[bool(prefix), point] += cpu_seconds(server.process.pid) - before
                        costs["bytes", point] += size / 2
    rows = [("bytes", "A request", "KB", 1e-3), (True, "CPU in a session", "ms", 1e3)]
    for kind, name, unit, scale in [*rows, (False, "CPU with no session", "ms", 1e3)]:
        first, last = (costs[kind, point] * scale / (CHATS * len(window)) for point in points)
        print(f"{name}: {first:.1f} and {last:.1f} {unit}, {last / first:.1f} x")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["load", "turns"]:
        with tempfile.TemporaryDirectory() as scratch, endstop(scratch) as running:
            asyncio.run({"load": load, "turns": turns}[name](running, scratch))
