"""`serve` collects rarely, so a request must be freed by its reference counts."""

import asyncio
import gc
import socket

import aiohttp
import pytest

from endstop import AsyncLLM, Completion
from endstop.cli.collector import rare_collections
from endstop.server.app import Limits, create_app
from endstop.server.bodies import Streamable
from endstop.server.http_server import HttpServer
from endstop.server.render import Policy, Renderer
from tests.support.dialects import ROUTES, body_of, user
from tests.support.scripted import ScriptedBackend

BODIES = {"/v1/completions": {"prompt": "a", "max_tokens": 3}} | {
    prefix + route: body_of(dialect, [user("a")], max_tokens=3)
    for dialect, route in ROUTES.items()
    for prefix in ("", "/sessions/one")
}


def bodies_and_results_alive():
    return sum(issubclass(type(each), Streamable | Completion) for each in gc.get_objects())


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    ("fields", "status"), [({"stream": True}, 200), ({}, 200), ({"top_p": 7}, 400)]
)
def test_a_request_is_freed_without_a_collection(byte_checkpoint, route, fields, status):
    async def scenario():
        llm = AsyncLLM(byte_checkpoint, ScriptedBackend(b"abcdef"))
        renderer = Renderer(byte_checkpoint, llm.backend.context_length, Policy())
        server = HttpServer(create_app(renderer, llm, "m", Limits()), 30, 0)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}{route}"
            body = BODIES[route] | fields
            async with aiohttp.ClientSession() as client, client.post(url, json=body) as reply:
                await reply.read()
            server.should_exit = True
            await serving
        return reply.status

    gc.collect()
    before = bodies_and_results_alive()
    gc.disable()
    try:
        assert (asyncio.run(scenario()), bodies_and_results_alive()) == (status, before)
    finally:
        gc.enable()


def test_a_command_leaves_the_collector_as_it_was():
    before = gc.get_threshold()
    with rare_collections():
        assert gc.get_threshold()[0] > before[0]
        assert gc.get_freeze_count()
    assert (gc.get_threshold(), gc.get_freeze_count()) == (before, 0)
