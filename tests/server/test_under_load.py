import http.client
import json
import select
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.scripted_server import wait_for
from testbed.launch import free_port, running
from tests.backends.test_http import until
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.served import WITHOUT_TORCH, Served, served

KEY = {"Authorization": "Bearer sesame"}
LONG = {"prompt": script("a"), "max_tokens": 4000}


@pytest.fixture(scope="module")
def fake():
    with serving(FakeVllm()) as fake:
        fake.pause = 0.01
        yield fake


def in_front_of(fake, folder, *flags):
    return served(folder, "--backend", "vllm", "--url", fake.url, *flags, without_torch=True)


@pytest.fixture(scope="module")
def guarded(fake, probe_folder):
    flags = "--api-key=sesame", "--max-queue=2", "--max-body-bytes=999", "--receive-seconds=1"
    with in_front_of(fake, probe_folder, *flags) as server:
        yield server


def begin(server, body, **options):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request(
        "POST", "/v1/completions", body, KEY | {"Content-Type": "application/json"}, **options
    )
    return connection


def test_the_key_and_the_body_limit(guarded):
    assert [guarded.send(route)[0] for route in ("/health", "/v1/models")] == [200, 401]
    assert guarded.send("/v1/models", headers={"Authorization": "Bearer sésame"})[0] == 401
    assert guarded.send("/v1/models", headers=KEY)[0] == 200
    assert guarded.send("/v1/completions", {"prompt": "a" * 999}, KEY)[0] == 413
    assert begin(guarded, iter([b" " * 1200])).getresponse().status == 413  # with no length given
    assert guarded.send("/v1/completions", b"[" * 900, KEY)[0] == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_a_disconnect(guarded, fake, stream):
    connection = begin(guarded, json.dumps(LONG | {"n": 2, "stream": stream}))
    assert until(lambda: fake.running == 2)
    assert guarded.send("/v1/completions", LONG, KEY)[0] == 429
    connection.close()
    assert until(lambda: not fake.running)
    assert guarded.send("/v1/completions", LONG | {"max_tokens": 1}, KEY)[0] == 200
    metrics = guarded.send("/metrics")[1]
    for line in ('finish_reason="abort"}', 'finish_reason="length"}', "samples_in_flight 0.0"):
        assert line in metrics


def connect(server, data):
    host, port = server.url.removeprefix("http://").split(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    connection.sendall(data)
    return connection


def statuses(connection):
    """Of the replies that come before the server closes the connection."""
    with connection, connection.makefile("rb") as replies:
        return [int(each[:3]) for each in replies.read().split(b"HTTP/1.1 ")[1:]]


def test_a_half_sent_request_is_timed_out(guarded):
    post = b"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\n"
    keyed, health = post + b"Authorization: Bearer sesame\r\n", b"GET /health HTTP/1.1\r\n\r\n"
    slow = json.dumps(LONG | {"max_tokens": 150, "stream": True}).encode()
    expected = {
        b"": [],
        post: [408],
        keyed + b"Content-Length: 99\r\n\r\n{": [408],
        keyed + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n": [408],
        post + b"Content-Length: 99\r\n\r\n{": [401],
        health + post: [200, 408],
        # A reply may take longer than that, even with half a request behind it.
        keyed + b"Content-Length: %d\r\n\r\n%s" % (len(slow), slow) + post: [200, 408],
    }
    connections = {data: connect(guarded, data) for data in expected}
    assert {data: statuses(each) for data, each in connections.items()} == expected


@pytest.mark.parametrize(("drop", "status"), [(b"a", b"408"), (b"a" * 30_000, b"431")])
def test_headers_that_never_end(guarded, drop, status):
    with connect(guarded, b"GET /health HTTP/1.1\r\nName: ") as connection:
        for _ in range(300):
            if select.select([connection], [], [], 0.1)[0]:
                break
            connection.sendall(drop)
        assert connection.recv(12) == b"HTTP/1.1 " + status


def test_sigterm_lets_requests_finish_and_tells_those_that_it_cuts(fake, probe_folder, tmp_path):
    port = free_port()
    flags = "--backend=vllm", f"--url={fake.url}", "--drain-seconds=4", f"--port={port}"
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", probe_folder, *flags]
    with (
        (tmp_path / "log").open("w") as log,
        running(command, output=log) as process,
        ThreadPoolExecutor() as pool,
    ):
        server = Served(f"http://127.0.0.1:{port}")
        wait_for(f"{server.url}/health", process)
        half_sent = connect(server, b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        bodies = [LONG | {"max_tokens": 100, "stream": True}, LONG | {"stream": True}, LONG]
        short, streamed, whole = (pool.submit(server.send, "/v1/completions", b) for b in bodies)
        assert until(lambda: fake.running == 3)
        process.send_signal(signal.SIGTERM)
        assert short.result()[1][-1]["choices"][0]["finish_reason"] == "length"
        *chunks, last = streamed.result()[1]
        assert (chunks[0]["choices"][0]["text"][:1], last["error"]["code"]) == ("a", 503)
        assert (whole.result(), statuses(half_sent)) == ((503, last), [503])
        assert process.wait(30) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_the_embedded_engine_ends_on_sigterm_without_a_word(tiny_folder, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "endstop", "serve", tiny_folder, f"--port={port}"]
    with (tmp_path / "log").open("w") as log, running(command, output=log) as process:
        wait_for(f"{url}/health", process, 120)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    assert (tmp_path / "log").read_text().splitlines() == [f"Serving {tiny_folder} at {url}"]
