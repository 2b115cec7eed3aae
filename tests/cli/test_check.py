import json
import shlex
import subprocess
import threading
from contextlib import suppress
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from endstop import LLM, Checkpoint, EngineError, EngineUnavailableError
from endstop.backends.outside.server_connection import ServerOptions
from endstop.diagnose.case import LeftOutError
from endstop.diagnose.raw_server import RawServer
from endstop.diagnose.suite import run_suite
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.models import smol_folder
from tests.support.scripted import ScriptedBackend

SCRIPT = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def broken(server):
    """A proxy to a sound server. `edit(route, body)` spoils requests, and `spoil` replies.

    `pages` are its own answers to GET.
    """

    class Proxy(BaseHTTPRequestHandler):
        edit = spoil = pages = None

        def do_GET(self):
            page = Proxy.pages.get(self.path)
            self.answer(*((200, page) if page else server.send(self.path)))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (body := Proxy.edit(self.path, body)) is None:
                self.rfile.read()  # silent until the client gives up
                return
            status, reply = server.send(self.path, body)
            self.answer(status, Proxy.spoil(reply))

        def answer(self, status, reply):
            events = reply if isinstance(reply, list) else ()
            text = "".join(f"data: {json.dumps(each)}\n\n" for each in events) or json.dumps(reply)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()

        def with_fault(edit=lambda route, body: body, spoil=lambda reply: reply, pages=None):
            Proxy.pages = pages or {}
            Proxy.edit, Proxy.spoil = staticmethod(edit), staticmethod(spoil)
            return f"http://127.0.0.1:{proxy.server_port}"

        yield with_fault
        proxy.shutdown()


def without(*names):
    return {"edit": lambda route, body: {k: v for k, v in body.items() if k not in names}}


def replacing(old, new):
    return {"spoil": lambda reply: json.loads(json.dumps(reply).replace(old, new))}


def changing(when, **values):
    return {"edit": lambda route, body: body | values if when(body) else body}


def forgetting_the_request(route, body):
    return body | {"completion_request": None} if "derender" in route else body


FAULTS = {
    "stop strings": {
        "edit": lambda route, body: body | {"stop": body["stop"][:1]} if "stop" in body else body
    },
    "stop ids": without("stop_token_ids"),
    "min_tokens": without("min_tokens"),
    "streaming": {"spoil": lambda reply: reply[:-1] if isinstance(reply, list) else reply},
    "split UTF-8": replacing("\\u754c", "\\ufffd"),
    "grammar endings": changing(lambda body: "structured_outputs" in body, ignore_eos=True),
    "greedy": changing(lambda body: body.get("temperature") == 0, temperature=1),
    "top_k spellings": changing(lambda body: body.get("top_k") == 0, top_k=-2),
    "bans and penalties": without("presence_penalty"),
    "derender": {"edit": forgetting_the_request},
    "hidden defaults": changing(lambda body: "top_p" not in body, top_p=0.8),
    "filters": without("min_p"),
    "filter order": changing(lambda body: body.get("top_k") == 3, top_p=1),
    "logprobs": changing(lambda body: "logprobs" in body, logprobs_mode="tempered"),
    "seeds": without("seed"),
    "reasoning": without("thinking_token_budget"),
    "repetition": without("repetition_detection"),
}


def test_it_finds_nothing_on_endstop_serve(endstop, server, probe_folder):
    done = endstop("check", probe_folder, "--url", server.url, "--json")
    cases = json.loads(done.out)["cases"]
    assert (done.status, {case["group"] for case in cases}) == (0, FAULTS.keys())
    assert {case["endstop"]["status"] for case in cases} == {"same"}
    assert sum(case["engine"]["status"] == "same" for case in cases) >= 90


@pytest.mark.parametrize("group", FAULTS)
def test_a_broken_server_is_caught(broken, probe_checkpoint, group):
    with RawServer(probe_checkpoint, broken(**FAULTS[group]), "vllm", ServerOptions()) as raw:
        statuses = {each.status for each in run_suite(raw, only=group)}
    assert ("refused" if group == "top_k spellings" else "differs") in statuses


def on_the_token_route(change):
    def edit(route, body):
        if "sampling_params" in body:
            change(body["sampling_params"])
        return body

    return {"edit": edit}


def with_the_sampled_token_first(reply):
    """As vLLM 0.25 does: [sampled, top 1..k], cut to k entries."""
    for choice in reply["choices"] if isinstance(reply, dict) else ():
        for row in (choice.get("logprobs") or {}).get("content") or ():
            k = 2 + (len(choice["token_ids"]) == 2)  # what each of the two cases asks for
            tops, sampled = row["top_logprobs"], row | {"top_logprobs": []}
            others = [each for each in tops if each["logprob"] != row["logprob"]]
            row["top_logprobs"] = [sampled, *others][:k]
    return reply


def with_one_seed(route, body):
    return {"seed": 42} | body


def with_equal_choices(reply):
    if len(reply["choices"]) == 4:
        reply["choices"][3] = reply["choices"][0]
    return reply


def without_patterns(route, body):
    if "pattern" in json.dumps(body):
        del body["structured_outputs"]["json"]["pattern"]
    return body


@pytest.mark.parametrize(
    ("group", "name", "fault"),
    [
        ("bans and penalties", "logit_bias", on_the_token_route(lambda p: p.pop("logit_bias", 0))),
        (
            "logprobs",
            "top logprobs beside an unlikely token",
            {"spoil": with_the_sampled_token_first},
        ),
        ("seeds", "unseeded requests share no sample", {"edit": with_one_seed}),
        ("seeds", "an unseeded group has no equal samples", {"spoil": with_equal_choices}),
        ("grammar endings", "a schema with a pattern", {"edit": without_patterns}),
    ],
)
def test_a_deployed_fault_is_caught_by_its_case_alone(broken, probe_checkpoint, group, name, fault):
    with RawServer(probe_checkpoint, broken(**fault), "vllm", ServerOptions()) as raw:
        found = [each.name for each in run_suite(raw, only=group) if each.status == "differs"]
    assert found == [name]


@pytest.mark.parametrize(
    ("backend", "info", "is_deterministic", "is_sent"),
    [
        ("sglang", {"version": "0.5.12", "enable_deterministic_inference": True}, True, False),
        ("sglang", {"version": "1.0.1", "enable_deterministic_inference": True}, True, True),
        ("dynamo", None, True, False),
        ("openai", None, True, False),
        ("openai", None, False, True),
    ],
)
def test_min_p_is_not_sent_to_what_may_be_a_deterministic_sglang_0_5(
    broken, probe_checkpoint, backend, info, is_deterministic, is_sent
):
    received = set()

    def edit(route, body):
        received.update(body)
        body.pop("nvext", None)
        return with_one_seed(route, body) if is_deterministic else body

    url = broken(edit, pages={"/server_info": info})
    with RawServer(probe_checkpoint, url, backend, ServerOptions()) as raw, suppress(LeftOutError):
        raw.ask([1], {"max_tokens": 1, "min_p": 0.1})
    assert ("min_p" in received) == is_sent


@pytest.mark.parametrize(
    ("model_info", "backend"), [({"is_generation": True}, "sglang"), (None, "openai")]
)
def test_the_engine_behind_sglang_router_is_recognised(
    broken, probe_checkpoint, model_info, backend
):
    pages = {
        "/v1/models": {"data": [{"id": "probe", "owned_by": "local"}]},
        "/get_server_info": {"router_manager": True},
        "/get_model_info": model_info,
    }
    with RawServer(probe_checkpoint, broken(pages=pages), None, ServerOptions()) as raw:
        assert raw.backend == backend


def test_a_time_out_keeps_the_finished_cases(endstop, broken, probe_folder, tmp_path):
    url = broken(lambda route, body: None if body.get("stop") == ["\n"] else body)
    command = ("check", probe_folder, "--url", url, "--option=timeout=2", "--option=max_retries=0")
    done = endstop(*command, "--json", "--html", tmp_path / "page.html")
    report = json.loads(done.out)
    assert (done.status, [case["engine"]["status"] for case in report["cases"]]) == (
        2,
        ["same"] * 3,
    )
    assert "text shares the stop's token" in report["incomplete"]
    assert "The check stopped" in (tmp_path / "page.html").read_text()


def test_the_curl_line_the_baseline_and_the_html(endstop, broken, probe_folder, tmp_path):
    command = ("check", probe_folder, "--backend", "openai", "--url")
    url = broken(**replacing('"why?"', json.dumps(SCRIPT + "'$(x)\x1b[2J")))
    first = endstop(*command, url, "--json")
    [cell] = [
        c["engine"] for c in json.loads(first.out)["cases"] if c["engine"]["status"] == "differs"
    ]
    assert first.status == 1
    assert SCRIPT.encode() in subprocess.check_output(shlex.split(cell["curl"]))

    (tmp_path / "old.json").write_text(first.out, encoding="utf-16")
    page = ["--html", tmp_path / "page.html", "--beside", tmp_path / "old.json"]
    assert endstop(*command, url, "--baseline", tmp_path / "old.json", *page).status == 0
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert "script" not in tags
    assert "".join(texts).count(SCRIPT) == 2

    worse = endstop(
        *command, broken(**replacing('"STOP"', '"\\u001b[2J"')), "--baseline", tmp_path / "old.json"
    )
    assert (worse.status, "\x1b" in worse.out, "curl -s" in worse.out) == (1, False, True)


def test_an_ordinary_model_runs_what_it_can(endstop):
    done = endstop("check", "distilbert/distilgpt2")
    assert done.status == 0
    assert "Through Endstop: 30 same" in done.out
    assert "left out: it needs a server with the probe" in done.out


def test_the_probe_on_a_users_tokenizer(endstop, tmp_path, smol_checkpoint):
    assert endstop("probe", tmp_path, "--tokenizer", smol_folder()).status == 0
    assert Checkpoint.load(tmp_path).eos_sources == smol_checkpoint.eos_sources
    done = endstop("check", tmp_path, "--json")
    statuses = [case["endstop"]["status"] for case in json.loads(done.out)["cases"]]
    assert done.status == 0, [
        c for c in json.loads(done.out)["cases"] if c["endstop"]["status"] == "differs"
    ]
    assert statuses.count("same") >= 80
    assert endstop("probe", tmp_path).status == 2


@pytest.mark.parametrize("group", ["stop strings", "derender"])
def test_a_frozen_engine_neither_differs_nor_passes(probe_checkpoint, group):
    with (
        serving(FakeVllm()) as fake,
        LLM(probe_checkpoint, "vllm", fake.url, timeout=0.3, max_retries=0) as llm,
        RawServer(probe_checkpoint, fake.url, "vllm", ServerOptions(timeout=0.3)) as raw,
    ):
        fake.freeze()
        for subject in (llm, raw):
            with pytest.raises(EngineUnavailableError, match=r"check stopped at .* in time"):
                next(run_suite(subject, only=group))


def test_an_error_is_not_a_silent_difference_whatever_its_words(probe_checkpoint):
    class Failing(ScriptedBackend):
        async def review(self, job):
            raise EngineError("the KV store cannot be reached")

    with LLM(probe_checkpoint, Failing([])) as llm:
        assert {each.status for each in run_suite(llm, only="derender")} == {"refused"}


def test_derender_through_endstop_reads_the_engines_own_tokens(probe_checkpoint):
    backend = ScriptedBackend(b"z" * 12)
    with LLM(probe_checkpoint, backend) as llm:
        assert [each.status for each in run_suite(llm, only="derender")] == ["differs"] * 4


def test_the_curl_line_has_the_options_but_no_secret(broken, probe_checkpoint):
    options = ServerOptions(api_key="first-secret", headers={"X-Team": "second-secret"})
    with RawServer(probe_checkpoint, broken(), "vllm", options) as raw:
        raw.ask([1], {"max_tokens": 1})
    assert raw.curl.endswith('-H "Authorization: Bearer $ENDSTOP_API_KEY" -H "X-Team: $X_TEAM"')
