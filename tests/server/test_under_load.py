import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.backends.test_http import until
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.served import served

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
    with in_front_of(
        fake, probe_folder, "--api-key=sesame", "--max-queue=2", "--max-body-bytes=999"
    ) as server:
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


def test_sigterm_lets_requests_finish(fake, probe_folder):
    with in_front_of(fake, probe_folder) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(
            server.post, "/v1/completions", LONG | {"max_tokens": 100, "stream": True}
        )
        assert until(lambda: fake.running)
        server.process.send_signal(signal.SIGTERM)
        assert len(reply.result()) > 1
        assert reply.result()[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(30) == 0
