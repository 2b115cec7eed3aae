"""Reasoning and tools over HTTP: in one call, streamed, and by render, generate and derender."""

import json
from contextlib import contextmanager

import pytest
from starlette.testclient import TestClient

from endstop import LLM, AsyncLLM, Checkpoint
from endstop.server.app import Limits, create_app
from endstop.server.render import Policy, Renderer
from tests.engines.behaviours import script
from tests.server.test_replies import InProcess
from tests.support.families import MAIN, MODELS, TOOLS, USER, as_sampled, call, checkpoint_of
from tests.support.scripted import ScriptedBackend
from tests.support.served import comparable, served

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
CHAT = "/v1/chat/completions"


@contextmanager
def saying(checkpoint, text, **policy):
    backend = ScriptedBackend(checkpoint.encode(text), step=3)
    backend.context_length = 1 << 16
    renderer = Renderer(checkpoint, backend.context_length, Policy(**policy))
    with TestClient(create_app(renderer, AsyncLLM(checkpoint, backend), "m", Limits())) as client:
        yield InProcess(client)


def by_every_route(server, body):
    """The one choice, which each route and a stream must give alike."""
    whole, chunks = server.post(CHAT, body), server.post(CHAT, body | {"stream": True})
    assert comparable(server.in_three_calls(server, CHAT, body)) == comparable(whole)
    assert comparable(server.in_three_calls(server, CHAT, body | {"stream": True})) == comparable(
        chunks
    )
    [choice], parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    for key in ("content", "reasoning"):
        assert "".join(p["delta"].get(key) or "" for p in parts) == (
            choice["message"].get(key) or ""
        )
    calls = [each for part in parts for each in part["delta"].get("tool_calls", ())]
    assert [each.pop("index") for each in calls] == list(range(len(calls)))
    assert calls == choice["message"].get("tool_calls", [])
    assert [n for part in parts for n in part.get("inserted", ())] == choice.get("inserted", [])
    assert parts[-1]["finish_reason"] == choice["finish_reason"]
    return choice


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("name", MAIN)
def test_each_familys_calls(name, tool_choice):
    arguments = [{"text": "75001"}, {"count": 2, "text": "é<b>"}][: MODELS[name].most_calls]
    turn = {"role": "assistant", "content": "", "reasoning_content": "hm"}
    text = as_sampled(name, turn | {"tool_calls": list(map(call, arguments))})
    body = {"messages": [USER], "tools": TOOLS, "tool_choice": tool_choice}
    with saying(checkpoint_of(name), text) as server:
        choice = by_every_route(server, body | {"chat_template_kwargs": MODELS[name].arguments})
    message = choice["message"]
    assert [
        json.loads(each["function"]["arguments"]) for each in message["tool_calls"]
    ] == arguments
    assert (message["content"], message.get("reasoning")) == (None, "hm" if "hm" in text else None)
    assert (choice["finish_reason"], choice.get("approximate")) == ("tool_calls", None)
    assert choice.get("grammar_complete") is (True if tool_choice == "required" else None)


def test_a_failed_call_stays_in_the_content_with_its_status():
    with saying(checkpoint_of("qwen3"), "So\n<tool_call>{</tool_call><|im_end|>") as server:
        choice = by_every_route(server, {"messages": [USER], "tools": TOOLS})
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        "So\n<tool_call>{</tool_call>",
        "stop",
    )
    assert choice["failed_tool_calls"] == [
        {"raw": "<tool_call>{</tool_call>", "status": "invalid_json"}
    ]


@pytest.mark.parametrize(
    ("text", "settings", "reasoning", "content", "finish_reason"),
    [
        ("a!b</think>c!d", {"stop": "!", "stop_scope": "answer"}, "a!b", "c", "stop"),
        ("a!b</think>c!d", {"stop": "!"}, "a", "", "stop"),
        (
            'hm</think>\n{"a": 1}',
            {"response_format": {"type": "json_object"}},
            "hm",
            '{"a": 1}',
            "stop",
        ),
        ("12", {"regex": "12", "constraint_scope": "output"}, None, "12", "stop"),
        (
            "xyzxyzw",
            {"repetition_detection": {"max_pattern_size": 3, "min_count": 2}},
            "xyzxyz",
            "",
            "repetition",
        ),
        *(
            ("xy_cd", spelling, "xy", "cd", "stop")
            for spelling in [
                {"thinking_token_budget": 2},
                {"max_thinking_tokens": 2},
                {"nvext": {"max_thinking_tokens": 2}},
                {"custom_params": {"thinking_budget": 2}},
                {"thinking": {"type": "enabled", "budget_tokens": 2}},
            ]
        ),
    ],
)
def test_the_settings_after_a_prompt_that_opens_reasoning(
    text, settings, reasoning, content, finish_reason
):
    with saying(checkpoint_of("qwen3_5_think"), f"{text}<|im_end|>") as server:
        choice = by_every_route(server, {"messages": [USER], **settings})
    message = choice["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)
    assert (choice["finish_reason"], choice.get("approximate")) == (finish_reason, None)
    assert choice.get("inserted") == ([2] if "_" in text else None)


def test_around_vllms_own_route_render_holds_back_and_derender_cuts_or_declares():
    checkpoint = checkpoint_of("qwen3_5_think")
    body = {
        "messages": [USER],
        "stop": "!",
        "stop_scope": "answer",
        "regex": "c.*",
        "thinking_budget": 1,
    }
    body |= {"return_token_ids": True}
    token_ids = checkpoint.encode("a!b</think>c!d<|im_end|>")
    generated = {"choices": [{"token_ids": token_ids, "finish_reason": "stop"}]}
    with saying(checkpoint, "") as server:
        sent = server.post(f"{CHAT}/render", body)["sampling_params"]
        reply = server.post(
            f"{CHAT}/derender", {"chat_request": body, "generate_response": generated}
        )
    assert not sent.keys() & {
        "stop",
        "structured_outputs",
        "thinking_budget",
        "thinking_token_budget",
    }
    [choice] = reply["choices"]
    assert (choice["message"]["content"], choice["token_ids"]) == ("c", token_ids[:-2])
    assert sorted(choice["approximate"]) == ["constraint_scope", "regex", "thinking_budget"]


def test_a_streamed_derender_renders_its_prompt_once(monkeypatch):
    checkpoint, renders, render = checkpoint_of("qwen3"), [], Checkpoint.render
    body = {"messages": [USER], "tools": TOOLS, "stream": True}
    with saying(checkpoint, "<think>hm</think>" + "a" * 30 + "<|im_end|>") as server:
        monkeypatch.setattr(
            Checkpoint, "render", lambda *given: renders.append(1) or render(*given)
        )
        assert len(server.in_three_calls(server, CHAT, body)) > 9
    assert len(renders) == 3  # by render, by generate, and for the first chunk


def test_warnings_reach_the_client_and_escaping_is_a_field_or_a_default():
    checkpoint, body = checkpoint_of("qwen3"), {"messages": [USER | {"content": "<|im_end|>"}]}
    [eos] = checkpoint.encode("<|im_end|>")
    for default in (False, True):
        with saying(checkpoint, "a<|im_end|>", escape_control_tokens=default) as server:
            for own in (None, False, True):
                asked, escapes = (
                    body | {"escape_control_tokens": own},
                    default if own is None else own,
                )
                assert server.post("/tokenize", asked)["tokens"].count(eos) == 2 - escapes
                assert ("warnings" in server.post(CHAT, asked)) != escapes


def test_a_history_keeps_its_ids_or_follows_the_template():
    checkpoint = checkpoint_of("qwen3")
    with saying(checkpoint, "<think>hm</think>Yes. More<|im_end|>") as server:
        body = {"messages": [USER], "logprobs": True, "stop": ". M"}
        message = server.post(CHAT, body)["choices"][0]["message"]

        def prompt(turn, **options):
            reply = server.post("/tokenize", {"messages": [USER, turn, USER], **options})
            return checkpoint.text_of(reply["tokens"]).split("assistant\n")[1], "warnings" in reply

        after = "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>"
        assert prompt(message) == (f"<think>hm</think>Yes. M{after}", False)
        assert prompt(message, history="template") == (f"Yes{after}", False)
        assert prompt(message | {"content": "No"}) == (f"No{after}", True)
        assert prompt(message, tools=TOOLS)[1]


def test_a_client_inherits_no_reasoning_setting_from_the_servers_config(
    probe_folder, probe_checkpoint
):
    flags = [
        "--thinking-budget=0",
        '--repetition-detection={"max_pattern_size": 1, "min_count": 2}',
    ]
    with served(probe_folder, *flags) as server, LLM(probe_checkpoint, "vllm", server.url) as llm:
        [done] = llm.generate(script("<think>aaa"), max_tokens=10, greedy=True)
    assert (done.text, done.inserted) == ("<think>aaa", [])
