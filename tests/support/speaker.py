"""A model that says what a function tells it to, and servers in this process that have it."""

import asyncio
import re
import socket
import threading
import time
import zlib
from array import array
from contextlib import contextmanager

from starlette.testclient import TestClient

from endstop import AsyncLLM
from endstop.contract.sample import Chunk
from endstop.contract.support import Support, Verdict
from endstop.server.app import Limits, create_app
from endstop.server.http_server import HttpServer
from endstop.server.render import Policy, Renderer
from tests.support.families import as_sampled, call, checkpoint_of
from tests.support.served import Served


def logprobs_after(prefix, token_ids):
    """Each depends on every token before it, as a real model's does."""
    state, logprobs = zlib.crc32(array("i", prefix).tobytes()), []
    for token in token_ids:
        state = zlib.crc32(array("i", [token]).tobytes(), state)
        logprobs.append(-1 - state / 2**32)
    return logprobs


class Speaker:
    """`say(prompt)` gives text, an assistant's message or ids. `held` stops it after 3 tokens."""

    name, replays_seeds = "speaker", False

    def __init__(self, family, say, context_length=1 << 16):
        self.family, self.checkpoint, self.say = family, checkpoint_of(family), say
        self.context_length, self.held = context_length, False
        self.samples, self.said, self.streamed, self.running = [], [], [], 0

    async def start(self):
        pass

    async def close(self):
        pass

    async def review(self, job):
        return [Verdict(name, Support.NATIVE) for name in job.sample.params.given()]

    async def generate(self, job):
        prompt, done = job.sample.prompt_token_ids, len(job.sample.output_token_ids)
        said = self.say(text := self.checkpoint.text_of(prompt))
        said = as_sampled(self.family, said, text) if isinstance(said, dict) else said
        token_ids = self.checkpoint.encode(said) if isinstance(said, str) else said
        self.samples.append(job.sample)
        self.streamed.append(job.streamed)
        self.said.append((tuple(prompt), tuple(token_ids[: job.sample.max_tokens])))
        logprobs = logprobs_after(prompt, token_ids)
        self.running += 1
        try:
            for start in range(done, len(token_ids), 3):
                while start and self.held:
                    await asyncio.sleep(0.005)
                part = slice(start, start + 3)
                tops = [{t: p} for t, p in zip(token_ids[part], logprobs[part], strict=True)]
                yield Chunk(token_ids[part], logprobs[part], tops)
        finally:
            self.running -= 1

    @property
    def prompts(self):
        return [self.checkpoint.text_of(each.prompt_token_ids) for each in self.samples]


def turn(content="", reasoning="", calls=()):
    message = {"role": "assistant", "content": content}
    message |= {"reasoning_content": reasoning} if reasoning else {}
    return message | ({"tool_calls": list(calls)} if calls else {})


def weather_agent(prompt):
    """It calls get_weather for two cities in turn, and then tells what it got."""
    results = re.findall(r"\d+ degrees", prompt)
    if len(results) == 2:
        return turn(f"It is {results[0]} and {results[1]}.", "I have both.")
    city = ["Paris", "Köln"][len(results)]
    return turn("", f"I need {city}.", [call({"city": city}, "get_weather")])


def _app(speaker, limits, store, policy):
    renderer = Renderer(speaker.checkpoint, speaker.context_length, Policy(**policy))
    return create_app(
        renderer, AsyncLLM(speaker.checkpoint, speaker), "m", limits or Limits(), store
    )


@contextmanager
def client_of(speaker, limits=None, store=None, **policy):
    with TestClient(_app(speaker, limits, store, policy)) as client:
        yield client


@contextmanager
def on_a_port(speaker, limits=None, store=None, **policy):
    server = HttpServer(_app(speaker, limits, store, policy), 30, 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Served(f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
