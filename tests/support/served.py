"""Runs `endstop serve` in a process of its own, and speaks to it."""

import json
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

from benchmarks.scripted_server import wait_for
from testbed.launch import free_port, running

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from endstop.cli import main; main()"


class Served:
    def __init__(self, url, process=None):
        self.url, self.process = url, process

    def send(self, route, body=None, headers=None):
        """The status, and the JSON, the list of events or the text."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        try:
            reply = urllib.request.urlopen(urllib.request.Request(self.url + route, data, headers))
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            text, kind = reply.read().decode(), reply.headers.get_content_type()
        if kind == "text/event-stream":
            *events, done = text.removesuffix("\n\n").split("\n\n")
            assert done == "data: [DONE]"
            return reply.status, [json.loads(event.removeprefix("data: ")) for event in events]
        return reply.status, json.loads(text) if kind == "application/json" else text

    def post(self, route, body):
        status, reply = self.send(route, body)
        assert status == 200, reply
        return reply

    def in_three_calls(self, generator, route, body):
        """Render here, generate there and derender here. A stream gives its chunks."""
        is_chat, rendered = "chat" in route, self.post(f"{route}/render", body)
        rendered = [rendered] if is_chat else rendered
        generated = [generator.post("/inference/v1/generate", each) for each in rendered]
        original = {"chat_request" if is_chat else "completion_request": body}
        if not body.get("stream"):
            whole = (
                {"generate_response": generated[0]}
                if is_chat
                else {"generate_responses": generated}
            )
            return self.post(f"{route}/derender", original | whole)
        chunks, state = [], None
        for chunk in generated[0]:
            step = {"stream": True, "generate_chunk": chunk, "stream_state": state}
            reply = self.post(f"{route}/derender", original | step)
            chunks.append(reply["chunk"])
            state = reply["stream_state"]
        return chunks


def comparable(reply):
    """A reply, or a stream's chunks, less what differs from call to call."""
    if isinstance(reply, list):
        return list(map(comparable, reply))
    return {key: value for key, value in reply.items() if key not in ("id", "created")}


@contextmanager
def served(*arguments, without_torch=False):
    port = free_port()
    python = [sys.executable, *(["-c", WITHOUT_TORCH] if without_torch else ["-m", "endstop"])]
    with running([*python, "serve", *arguments, "--port", port]) as process:
        wait_for(f"http://127.0.0.1:{port}/health", process)
        yield Served(f"http://127.0.0.1:{port}", process)
