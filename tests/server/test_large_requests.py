import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop import Checkpoint
from endstop.server import encoding, repeats
from endstop.server.choice_delta import ChoiceDelta
from tests.server.test_replies import Recording, in_process
from tests.support.scripted import ScriptedBackend

PADDING = {"user": "a" * 5000}
HI = [{"role": "user", "content": "hi"}]
GENERATED = {"choices": [{"token_ids": [98]}]}


@pytest.fixture(scope="module")
def served(byte_checkpoint):
    with in_process(byte_checkpoint, Recording(b"bb"), max_tokens=2) as server:
        yield server


def threads_that_call(monkeypatch, owner, name):
    threads, function = set(), getattr(owner, name)

    def noted(*arguments, **keywords):
        threads.add(threading.current_thread().name.partition("_")[0])
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, noted)
    return threads


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/completions/render", {"prompt": ["hi", "ho"]}),
        ("/v1/chat/completions", {"messages": HI}),
        ("/v1/chat/completions/render", {"messages": HI}),
        ("/inference/v1/generate", {"token_ids": [1]}),
        ("/tokenize", {"messages": HI}),
        ("/detokenize", {"tokens": [98]}),
        (
            "/v1/chat/completions/derender",
            {"chat_request": {"messages": HI}, "generate_response": GENERATED},
        ),
    ],
)
def test_a_large_body_is_read_off_the_loop_and_means_the_same(served, monkeypatch, route, body):
    def lasting(reply):
        replies = reply if isinstance(reply, list) else [reply]
        return [each | dict.fromkeys(("id", "request_id", "created")) for each in replies]

    small = served.post(route, body)
    threads = threads_that_call(monkeypatch, Checkpoint, "render")
    assert lasting(served.post(route, body | PADDING)) == lasting(small)
    assert threads == {"endstop-worker"}


@pytest.mark.parametrize("wrong", [{"prompt": [1.5]}, {"logit_bias": {"a": 1}}, {"echo": []}])
def test_a_large_body_gets_the_same_errors(served, wrong):
    body = {"prompt": "a"} | wrong
    status, error = served.send("/v1/completions", body)
    assert (status, served.send("/v1/completions", body | PADDING)) == (400, (400, error))


@pytest.mark.parametrize(("last", "status"), [(98, 200), (-1, 400), (True, 400), (1.0, 400)])
def test_every_id_of_a_long_list_is_checked(served, last, status):
    assert served.send("/detokenize", {"tokens": [98] * 9000 + [last]})[0] == status


def test_a_large_reply_is_written_off_the_loop(served, monkeypatch):
    threads = threads_that_call(monkeypatch, ChoiceDelta, "choice_fields")
    reply = served.post("/v1/completions", {"prompt": "a" * 200, "n": 30, "echo": True})
    assert [each["text"] for each in reply["choices"]] == ["a" * 200 + "bb"] * 30
    assert threads == {"endstop-worker"}


def test_brackets_count_only_outside_strings(served):
    count, body = 1 << 19, {"prompt": "a"}
    status, reply = served.send("/v1/completions", body | {"metadata": [[]] * count})
    assert (status, "524,288 arrays and objects" in reply["error"]["message"]) == (413, True)
    served.post("/v1/completions", body | {"metadata": ["\\", '"' + "[" * count]})


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("", {"prompt": "a" * 100, "n": 11, "echo": True}),
        ("", {"prompt": "a" * 100, "prompt_logprobs": 10}),
        ("/render", {"prompt": ["a"] * 11, "regex": "a" * 100}),
        (
            "/derender",
            {
                "completion_request": {"prompt": "a" * 100, "return_token_ids": True},
                "generate_responses": [{"choices": [{"index": i} for i in range(11)]}],
            },
        ),
    ],
)
def test_what_a_reply_repeats_is_bounded(served, monkeypatch, route, body):
    monkeypatch.setattr(repeats, "MAX_REPEATED_TOKENS", 1000)
    status, reply = served.send(f"/v1/completions{route}", body)
    assert (status, "the limit is 1,000" in reply["error"]["message"]) == (400, True)
    served.post("/v1/completions", {"prompt": "a" * 100, "n": 10, "echo": True})


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", lambda text: {"prompt": text}),
        ("/v1/completions", lambda text: {"prompt": text, "add_special_tokens": False}),
        ("/v1/chat/completions", lambda text: {"messages": [{"role": "user", "content": text}]}),
        (
            "/v1/chat/completions",
            lambda text: {
                "messages": [{"role": "assistant"}, {"role": "user", "content": text}],
                "required_prefix_token_ids": [1],
            },
        ),
    ],
)
def test_a_huge_prompt_is_refused_from_its_beginning(byte_checkpoint, monkeypatch, route, body):
    lengths, encode = [], byte_checkpoint.tokenizer.encode
    noted = lambda text, **how: lengths.append(len(text)) or encode(text, **how)  # noqa: E731
    monkeypatch.setattr(byte_checkpoint.tokenizer, "encode", noted, raising=False)
    with in_process(byte_checkpoint, ScriptedBackend(b"")) as server:
        status, reply = server.send(route, body("ab cd " * 100_000))
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(lengths) < 10_000


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
)


@given(JSON)
def test_json_in_pieces_is_the_same_json(content):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "LARGE", 2)
        patch.setattr(encoding, "_CONTAINERS_AT_ONCE", 2)
        assert json.loads(encoding.encoded_in_pieces(content)) == content
