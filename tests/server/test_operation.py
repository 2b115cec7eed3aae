"""Training while serving, and what an operator needs: readiness, ids, logs, metrics, TLS, CORS."""

import json
import re
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import trustme
from starlette.testclient import TestClient

from endstop import AsyncLLM
from endstop.server import app
from endstop.server.app import Limits, create_app
from endstop.server.render import Policy, Renderer
from testbed.launch import free_port, running
from tests.support.dialects import ROUTES, ask, body_of, user
from tests.support.fake_vllm import FakeVllm, serving, step_of
from tests.support.served import served
from tests.support.speaker import Speaker, client_of, eventually, turn

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
HI = [user("Hi")]


def in_front_of(checkpoint, backend, url=None, **options):
    llm = AsyncLLM(checkpoint, backend, url, **options)
    made = create_app(Renderer(checkpoint, 2048, Policy()), llm, "m", Limits(admin_key="sesame"))
    return TestClient(made, headers={"x-api-key": "sesame"}), llm


def vllm():
    fake = FakeVllm()
    fake.first_version, fake.pause = "default", 0.002
    return serving(fake)


@pytest.mark.parametrize("how", ["by the server", "by the trainer", "with the engine's abort"])
def test_agents_wait_for_an_update_and_never_see_an_abort(probe_checkpoint, how):
    with vllm() as fake, in_front_of(probe_checkpoint, "vllm", fake.url)[0] as client:
        asked = [(dialect, session) for dialect in ROUTES for session in (dialect, None)]

        def call(dialect, session):
            body = body_of(dialect, [user("Q" * 40)], max_tokens=200, stream=True, ignore_eos=True)
            return client.post(f"/sessions/{session}" * bool(session) + ROUTES[dialect], json=body)

        with ThreadPoolExecutor(len(asked)) as pool:
            calls = [pool.submit(call, *each) for each in asked]
            eventually(lambda: fake.running == len(asked) and fake.tokens > 100)
            if how == "with the engine's abort":
                fake.paused = "abort"
                eventually(lambda: not fake.running)
                fake.step, fake.version, fake.paused = 3, "3", None
            else:
                assert client.post("/pause").json() == {"paused": True}
                eventually(lambda: not fake.running)
                assert client.get("/ready").json()["paused"]
                if how == "by the server":
                    update = client.post("/update_weights", json={"weight_dir": "w3", "version": 3})
                    assert update.json() == {"paused": True, "version": "3"}
                    client.post("/resume")
                else:
                    fake.step = 3
                    client.post("/resume", json={"version": 3})
        for reply in (each.result().text for each in calls):
            assert re.findall(r'"finish_reason":"(\w+)"', reply) == ["length"]
        for dialect in ROUTES:
            [found] = client.get(f"/sessions/{dialect}").json()["trajectories"]
            old, new = found["weight_versions"]
            assert (old["version"], new["version"], old["end"]) == ("default", "3", new["start"])
            assert new["end"] - old["start"] == sum(found["loss_mask"]) == 200
            for each, step in ((old, 0), (new, 3)):
                assert set(map(step_of, found["logprobs"][each["start"] : each["end"]])) == {step}


def test_a_session_stays_on_one_replica_whatever_its_prompts(probe_checkpoint):
    with ExitStack() as stack:
        fakes = [stack.enter_context(vllm()) for _ in range(3)]
        client = stack.enter_context(
            in_front_of(probe_checkpoint, "vllm", [f.url for f in fakes])[0]
        )
        for number in range(24):
            ask(client, "chat", [user(f"{number}")], session=f"é{number % 4}", max_tokens=1)
    seen = [set(fake.sessions) - {None} for fake in fakes]
    assert sorted(map(len, seen)) == [1, 1, 2]
    assert len(set().union(*seen)) == 4


@pytest.mark.parametrize("replicas", [1, 2])
def test_ready_follows_the_engines_and_health_does_not(probe_checkpoint, replicas, monkeypatch):
    monkeypatch.setattr(app, "READY_SECONDS", 1)
    with ExitStack() as stack:
        fakes = [stack.enter_context(vllm()) for _ in range(replicas)]
        client = stack.enter_context(
            in_front_of(probe_checkpoint, "vllm", [f.url for f in fakes])[0]
        )

        def statuses():
            return client.get("/ready").status_code, client.get("/health").status_code

        ask(client, "chat", HI, max_tokens=1)
        for fake in fakes:
            assert statuses() == (200, 200)
            fake.kill()
        assert statuses() == (503, 200)
        fakes[0].revive()
        assert statuses() == (200, 200)
        ask(client, "chat", HI, max_tokens=1)
        fakes[0].freeze()
        assert statuses() == (503, 200)
        fakes[0].thaw()
        client.post("/resume", json={"version": "1"})
        fakes[0].restart()
        assert statuses() == (503, 200)


def test_the_embedded_engines_readiness_times_and_bad_updates(probe_checkpoint, tmp_path):
    client, llm = in_front_of(probe_checkpoint, "local")
    with client, ThreadPoolExecutor() as pool:
        client.post("/pause")
        waiting = pool.submit(ask, client, "chat", HI, max_tokens=5, ignore_eos=True)
        eventually(lambda: "endstop_samples_in_flight 1.0" in client.get("/metrics").text)
        assert "endstop_paused 1.0" in client.get("/metrics").text
        for folder in (tmp_path, tmp_path / "none"):
            assert (
                client.post("/update_weights", json={"weight_dir": str(folder)}).status_code == 400
            )
        time.sleep(0.2)
        client.post("/resume?version=9")
        waiting.result()
        [found] = client.get("/sessions/s").json()["trajectories"]
        assert found["weight_versions"][0]["version"] == "9"
        sums = dict(re.findall(r"endstop_(\w+)_sum (\S+)", client.get("/metrics").text))
        assert float(sums["time_to_first_token_seconds"]) > float(sums["queue_seconds"]) >= 0.2
        assert float(sums["generation_tokens_per_second"]) > 0
        assert client.get("/ready").json() == {"status": "ready", "paused": False, "version": "9"}
        llm.backend.thread.close()
        assert (client.get("/ready").status_code, client.get("/health").status_code) == (503, 200)


def test_a_paused_server_does_not_wait_to_stop(probe_folder):
    with served(probe_folder, "--admin-key=sesame") as server, ThreadPoolExecutor() as pool:
        server.send("/pause", {}, {"x-api-key": "sesame"})
        waiting = pool.submit(server.send, "/sessions/s/v1/responses", {"input": "Hi"})
        eventually(lambda: "endstop_samples_in_flight 1.0" in server.send("/metrics")[1])
        server.process.terminate()
        assert (waiting.result(30)[0], server.process.wait(30)) == (503, 0)


def test_request_ids_and_an_access_log_without_prompts_or_keys(capsys):
    limits = Limits("sesame", has_access_log=True)
    with client_of(Speaker("qwen3", lambda _: turn("A reply")), limits) as client:
        body, route = {"input": "A secret"}, "/sessions/a%22b/v1/responses?key=sesame"
        replies = [
            client.post(
                route, json=body, headers={"x-api-key": "sesame", "x-request-id": "mine-1"}
            ),
            client.post("/A secret", headers={"x-api-key": "sesame2", "x-request-id": "a b"}),
        ]
    log = capsys.readouterr().err
    lines = [json.loads(line) for line in log.splitlines()]
    assert not re.search("secret|sesame|reply", log)
    assert [line["request_id"] for line in lines] == [r.headers["x-request-id"] for r in replies]
    assert (lines[0]["request_id"], lines[1]["request_id"][:4]) == ("mine-1", "req_")
    assert [(line["status"], line.get("session")) for line in lines] == [(200, 'a"b'), (401, None)]
    assert lines[0]["completion_tokens"] == replies[0].json()["usage"]["output_tokens"]


def test_tls_and_cors(probe_folder, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "c.pem"
    )
    authority.configure_trust(context := ssl.create_default_context())
    flags = [
        "--ssl-certfile",
        tmp_path / "c.pem",
        "--allowed-origins",
        "https://a.example,http://b",
    ]
    command = [
        sys.executable,
        "-m",
        "endstop",
        "serve",
        probe_folder,
        "--render-only",
        "--port",
        port,
    ]
    client = httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=context)

    def is_up():
        try:
            return client.get("/ready").is_success
        except httpx.ConnectError:
            return False

    with running([*command, *flags, "--api-key", "sesame"]), client:
        eventually(is_up, 120)
        for origin, allowed in (("https://a.example", "https://a.example"), ("https://c", None)):
            asked = {"origin": origin, "access-control-request-method": "POST"}
            for reply in (
                client.options("/tokenize", headers=asked),
                client.post("/tokenize", headers=asked),
            ):
                assert reply.headers.get("access-control-allow-origin") == allowed
        counted = client.post("/tokenize", json={"prompt": "Q"}, headers={"x-api-key": "sesame"})
        assert counted.json()["count"] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--admin-key", ""], "admin key is empty"),
        (["--admin-key", "a", "--api-key", "a"], "Give another"),
        (["--ssl-keyfile", "a"], "Give both"),
        (["--ssl-certfile", "none.pem"], "Cannot read none.pem"),
        (["--sessions", "no/such.db"], "Check the path"),
        (["--render-only", "--sessions", "a"], "generates nothing"),
    ],
)
def test_flags_that_cannot_work(endstop, probe_folder, flags, cause):
    done = endstop("serve", probe_folder, *flags)
    assert (done.status, cause in done.err) == (2, True), done.err
