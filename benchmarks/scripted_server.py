"""A server that costs almost nothing, with vLLM's /v1/completions. Every token is the letter a.

A token's logprob is -1, less the number of weight updates so far.

Usage: python -m benchmarks.scripted_server PORT SECONDS_A_TOKEN [CONTEXT_LENGTH]
"""

import asyncio
import json
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from functools import cache

from testbed.launch import HOST, free_port, running


def reply(count, finish_reason, logprob=None):
    logprobs = logprob and {"token_logprobs": [logprob] * count}
    choice = {"index": 0, "text": "a" * count, "token_ids": [97] * count, "logprobs": logprobs}
    return json.dumps(
        {
            "id": "cmpl-0",
            "object": "text_completion",
            "created": 0,
            "model": "scripted",
            "choices": [choice | {"finish_reason": finish_reason}],
            "usage": {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1},
        }
    )


def chunked(text):
    return f"{len(text):x}\r\n{text}\r\n".encode()


@cache
def event(is_last, logprob):
    if not is_last:
        return chunked(f"data: {reply(1, None, logprob)}\n\n")
    return chunked(f"data: {reply(1, 'length', logprob)}\n\ndata: [DONE]\n\n") + chunked("")


CONTEXT = 4096
CONTROL_ROUTES = (b"/is_paused", b"/pause", b"/resume", b"/collective_rpc", b"/reset_prefix_cache")
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)


class Connection(asyncio.Protocol):
    updates = 0

    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, ended, body = self.received.partition(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].split(b"\r\n")[0]
        if not ended or len(body) < int(length or 0):
            return
        self.received, route = b"", head.split()[1]
        if route == b"/v1/models":
            self.answer(200, json.dumps({"data": [{"id": "scripted", "max_model_len": CONTEXT}]}))
        elif route == b"/health" or route.startswith(CONTROL_ROUTES):
            Connection.updates += route == b"/collective_rpc"
            self.answer(200, "{}")
        elif route != b"/v1/completions":
            self.answer(404, "{}")
        elif (request := json.loads(body)).get("stream"):
            self.transport.write(STREAM_HEAD)
            self.send_token(request, request["max_tokens"])
        else:
            self.answer(200, reply(request["max_tokens"], "length", self.logprob(request)))

    def answer(self, status, text):
        head = f"HTTP/1.1 {status} OK\r\nContent-Type: application/json\r\n"
        self.transport.write(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())

    def logprob(self, request):
        return -1.0 - self.updates if "logprobs" in request else None

    def send_token(self, request, left):
        if not self.transport.is_closing():
            self.transport.write(event(left == 1, self.logprob(request)))
            if left > 1:
                asyncio.get_running_loop().call_later(PAUSE, self.send_token, request, left - 1)


def wait_for(url, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return urllib.request.urlopen(url, timeout=5).close()
        except OSError:
            if time.monotonic() > deadline or (process and process.poll() is not None):
                raise
            time.sleep(0.1)


@contextmanager
def scripted_server(seconds_a_token, context_length=4096):
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.scripted_server", port, seconds_a_token]
    with running([*command, context_length], output=subprocess.DEVNULL) as process:
        wait_for(f"http://{HOST}:{port}/v1/models", process)
        yield f"http://{HOST}:{port}"


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Connection, HOST, port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    PAUSE, CONTEXT = float(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else CONTEXT
    asyncio.run(serve(int(sys.argv[1])))
