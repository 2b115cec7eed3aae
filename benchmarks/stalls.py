"""A stream's longest gap, while one request at each of the server's limits runs beside it.

Usage: python -m benchmarks.stalls [scripted] [embedded] [WORDS OF A CASE'S NAME ...]

Both servers have SmolLM2's tokenizer. The embedded model has its 30 layers too, but narrow and
random ones, so that a gap is Endstop's and not the model's arithmetic.
"""

import asyncio
import http.client
import json
import random
import socket
import string
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import msgspec

from benchmarks import grammars, scripted_server
from endstop.contract import limits
from endstop.server.large_bodies import BYTES_FOR_A_CONTAINER
from endstop.server.repeats import MAX_REPEATED_TOKENS
from testbed.launch import HOST, free_port, running

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE, BODY_BYTES, RECEIVE_SECONDS = 49152, 8 << 20, 1
CONTEXTS = {"scripted": 131072, "embedded": 4096}
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HALF_A_REQUEST = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"


def words(count, length):
    draw = random.Random(0).choices
    return ["".join(draw(string.ascii_lowercase, k=length)) for _ in range(count)]


def complete(**fields):
    return COMPLETE, {"prompt": "Hi", "max_tokens": 2} | fields


def chat(*contents, **fields):
    messages = [{"role": "user", "content": content} for content in contents]
    return CHAT, {"messages": messages, "max_tokens": 2} | fields


def derender(*choices, **request):
    body = {"completion_request": {"prompt": "Hi"} | request}
    return f"{COMPLETE}/derender", body | {"generate_responses": [{"choices": choices}]}


def cases(context):
    """By name: what makes a route and a body of a given size, and the size that is the limit."""
    most, full = limits.MAX_SAMPLES, BODY_BYTES - 1000
    stops = words(limits.MAX_STOP_STRINGS + 1, limits.MAX_STOP_STRING_BYTES)
    bias = dict.fromkeys(range(VOCAB_SIZE + 1), 0.5).items()
    scored = {"token_id": 97, "logprob": -0.5}
    tool = {"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}
    limited = {
        "stop strings": (lambda k: complete(stop=stops[:k], n=most), len(stops) - 1),
        "stop ids": (
            lambda k: complete(stop_token_ids=[*range(1000, 1000 + k)], n=most),
            limits.MAX_STOP_TOKEN_IDS,
        ),
        "bad words": (lambda k: complete(bad_words=words(k, 7), n=256), limits.MAX_BAD_WORDS),
        "bad words' bytes": (
            lambda k: complete(bad_words=words(limits.MAX_BAD_WORDS, k)),
            limits.MAX_BAD_WORD_BYTES,
        ),
        "logit_bias": (lambda k: complete(logit_bias=dict([*bias][:k]), n=256), VOCAB_SIZE),
        "n": (lambda k: complete(n=k, stream=True), most),
        "prompts": (lambda k: complete(prompt=["Hi"] * k, stop=stops[:-1]), most),
        "beam_width": (lambda k: complete(beam_width=k, max_tokens=8), limits.MAX_BEAM_WIDTH),
        "logprobs": (
            lambda k: chat("Hi", logprobs=True, top_logprobs=k, n=256, max_tokens=8),
            limits.MAX_LOGPROBS,
        ),
        "prompt_logprobs": (
            lambda k: complete(prompt=[97] * 2048, prompt_logprobs=k),
            limits.MAX_LOGPROBS,
        ),
        "cache_salt": (lambda k: complete(cache_salt="a" * k), limits.MAX_CACHE_SALT_BYTES),
        "context, in text": (lambda k: complete(prompt=" word" * k), context - 1),
        # Few samples on the embedded engine, where each one's attention makes every step longer.
        "context, in ids": (lambda k: complete(prompt=[97] * k, n=context // 512), context - 1),
        "repeated tokens": (
            lambda k: derender(
                *({"index": index} for index in range(most)), prompt=[97] * k, echo=True
            ),
            min(context - 1, MAX_REPEATED_TOKENS // most),
        ),
        "arrays and objects": (
            lambda k: chat("Hi", metadata=[[]] * k),
            BODY_BYTES // BYTES_FOR_A_CONTAINER - 4,
        ),
        "body": (lambda k: (COMPLETE, b'{"prompt":"Hi","max_tokens":2}'.ljust(k)), BODY_BYTES),
    }
    for name, (make, limit) in limited.items():
        yield name, make(limit)
        yield f"{name}, one more", make(limit + 1)
    for name, constraint in grammars.AT_THE_LIMITS.items():
        yield f"grammar: {name}", complete(max_tokens=8, **constraint)
    yield "a body of text", complete(prompt="ab cd " * (full // 6))
    yield "a body of ids", complete(prompt=[1] * (full // 2))
    yield "a body of wrong ids", complete(prompt=[1.5] * (full // 4))
    yield "a body of wrong biases", complete(logit_bias=dict.fromkeys(words(full // 14, 8), ""))
    yield "a body of messages", chat(*["a"] * (full // 30))
    yield "a body of tools", chat("Hi", tools=[tool] * (full // 80))
    prompts = ["ab cd " * min(full // most // 6 - 1, context // 4)] * most
    yield "a body of prompts to render", (f"{COMPLETE}/render", {"prompt": prompts})
    yield "a body to tokenize", ("/tokenize", {"prompt": "some words " * (full // 11)})
    yield "a body to detokenize", ("/detokenize", {"tokens": [99] * (full // 3)})
    count = full // 34
    choice = {"token_ids": [97] * count, "logprobs": {"content": [scored] * count}}
    yield "a body to derender", derender(choice, logprobs=0)
    yield "half a request", (None, HALF_A_REQUEST)


class Asked(msgspec.Struct):
    max_tokens: int
    prompt: msgspec.Raw
    stream: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    allowed_token_ids: list[int] | None = None


class Engine(scripted_server.Connection):
    """The scripted server with a long context, logprobs and allow-lists. It skips most of a large
    body, since parsing that would make gaps of its own."""

    asked = None

    def data_received(self, data):
        head, _, body = (self.received + data).partition(b"\r\n\r\n")
        try:
            self.asked = msgspec.json.decode(body, type=Asked) if body.endswith(b"}") else None
        except msgspec.DecodeError:
            self.asked = None
        if self.asked and len(body) > 4096:
            body = msgspec.json.encode(msgspec.structs.replace(self.asked, prompt=[97]))
            self.received, start = b"", head.partition(b"\r\n")[0]
            data = b"%s\r\ncontent-length: %d\r\n\r\n%s" % (start, len(body), body)
        super().data_received(data)

    def answer(self, status, text):
        text = text.replace("4096", str(CONTEXTS["scripted"])) if "max_model_len" in text else text
        if status == 200 and (asked := self.asked):
            reply = json.loads(text)
            choice = reply["choices"][0]
            if asked.allowed_token_ids:
                choice["token_ids"] = asked.allowed_token_ids[-1:]
            if asked.logprobs is not None:
                top = {f"token_id:{97 + rank}": -1.0 - rank for rank in range(asked.logprobs)}
                rows = [top] * len(choice["token_ids"])
                choice["logprobs"] = {"token_logprobs": [-1.0] * len(rows), "top_logprobs": rows}
            if (count := asked.prompt_logprobs) is not None:
                top = {97 + rank: {"logprob": -1.0 - rank} for rank in range(count or 1)}
                choice["prompt_logprobs"] = [None, *[top] * bytes(asked.prompt).count(b",")]
            text = msgspec.json.encode(reply).decode()
        super().answer(status, text)


def run_engine(port):
    scripted_server.Connection, scripted_server.PAUSE = Engine, 0.01
    asyncio.run(scripted_server.serve(port))


def write_model(folder, context):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

    narrow = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(
        TOKENIZER, max_position_embeddings=context, **narrow, **heads
    )
    set_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return folder


@contextmanager
def server(kind):
    with ExitStack() as stack:
        if kind == "embedded":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            arguments = [write_model(folder, CONTEXTS[kind])]
        else:
            url = f"http://{HOST}:{(port := free_port())}"
            code = f"from benchmarks.stalls import run_engine; run_engine({port})"
            engine = stack.enter_context(running([sys.executable, "-c", code]))
            scripted_server.wait_for(f"{url}/v1/models", engine)
            arguments = [TOKENIZER, "--backend=vllm", f"--url={url}"]
        arguments += ["--port", port := free_port(), "--receive-seconds", RECEIVE_SECONDS]
        process = stack.enter_context(
            running([sys.executable, "-m", "endstop", "serve", *arguments])
        )
        scripted_server.wait_for(f"http://{HOST}:{port}/health", process, 300)
        yield port, process.pid


def post(port, route, data):
    connection = http.client.HTTPConnection(HOST, port, timeout=300)
    connection.request("POST", route, data, {"Content-Type": "application/json"})
    return connection.getresponse()


def status_of(port, route, data):
    if route is None:
        with socket.create_connection((HOST, port)) as connection:
            connection.sendall(data)
            return int(connection.recv(100).split()[1])
    with post(port, route, data) as reply:
        while reply.read(1 << 20):
            pass
        return reply.status


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


def beside_a_stream(port, pid, work):
    """What the work gives, the stream's longest gap, and the server's most CPU time in a gap."""
    body = {"prompt": "Hi", "stream": True, "ignore_eos": True}
    result = []
    thread = threading.Thread(target=lambda: result.append(work()))
    gap = cpu = 0
    with ExitStack() as streams:
        stream = streams.enter_context(post(port, COMPLETE, json.dumps(body)))
        stream.read1()
        last = time.perf_counter(), cpu_seconds(pid)
        thread.start()
        while not result and thread.is_alive():
            if not stream.read1():  # it has filled its context, so another takes its place
                stream = streams.enter_context(post(port, COMPLETE, json.dumps(body)))
                assert stream.status == 200, stream.read()
            now = time.perf_counter(), cpu_seconds(pid)
            gap, cpu, last = max(gap, now[0] - last[0]), max(cpu, now[1] - last[1]), now
    return result[0], gap, cpu


def main(kind, wanted):
    with server(kind) as (port, pid):
        # The first requests compile the engine's kernels.
        for route, body in (complete(n=2, logprobs=1), complete(regex="a+")):
            status_of(port, route, json.dumps(body))
        _, idle, _ = beside_a_stream(port, pid, lambda: time.sleep(2))
        print(f"{kind}, context {CONTEXTS[kind]:,}: the longest gap when idle is {idle:.3f} s")
        print(f"{'request':36} status  took, s  gap, s  x idle  CPU in a gap, s")
        longest = 0
        for name, (route, body) in cases(CONTEXTS[kind]):
            if wanted and not any(word in name for word in wanted):
                continue
            data = body if isinstance(body, bytes) else msgspec.json.encode(body)
            started, work = time.perf_counter(), partial(status_of, port, route, data)
            status, gap, cpu = beside_a_stream(port, pid, work)
            took, longest = time.perf_counter() - started, max(longest, gap)
            print(
                f"{name:36} {status:6} {took:8.2f} {gap:7.2f} {gap / idle:7.1f} {cpu:16.2f}",
                flush=True,
            )
        print(f"{kind}: the longest gap is {longest:.2f} s\n")


if __name__ == "__main__":
    for each in [kind for kind in CONTEXTS if kind in sys.argv] or CONTEXTS:
        main(each, [word for word in sys.argv[1:] if word not in CONTEXTS])
