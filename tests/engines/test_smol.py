"""A real model on each real engine."""

import json
import urllib.request

import pytest

from endstop import LLM, Request
from testbed.launch import serve
from tests.support.models import smol_folder, smol_with_eos_zero

NUMBER = Request([{"role": "user", "content": "Give me a number."}], regex="[0-9]+", logprobs=None)
PROMPTS = ["The capital of France is", "def fibonacci(n):", "日本の首都は", "Emoji: 🦩🦩🦩"]
SETTINGS = {"greedy": True, "max_tokens": 16}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}},
    "required": ["city"],
}
GRAMMARS = [
    Request("A city, as JSON: ", json_schema=SCHEMA),
    Request("A link, as JSON: ", json_schema={"type": "string", "pattern": "^https://[a-z]{3}"}),
    Request("Red, green", regex=r"(\w+\s?){1,200}"),  # too ambiguous to be sent
]
THINKS = "Q: What is 12 times 12?\nA: <think>Let me see."
NUMBER_AFTER = {"constraint_scope": "answer", "thinking_budget": 9}
LOOPS = {"repetition_detection": {"max_pattern_size": 6, "min_count": 3}}
ADD = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}, "required": ["a"]}}
REASONING = [
    Request(THINKS, thinking_budget=7, stop=[".", "\n", "e"], stop_scope="answer", min_tokens=2),
    Request(THINKS, regex="[0-9]{3}", **NUMBER_AFTER),
    Request(THINKS, json_schema=SCHEMA, **NUMBER_AFTER, **LOOPS, stop="}", stop_scope="answer"),
    Request("<think>No.</think>Yes.\n" * 4 + "<think>", regex="Y[a-z]+", constraint_scope="answer"),
    Request("<think>No.</think>Yes.\n" * 4, regex="Y[a-z]+", constraint_scope="answer"),
    Request("A number: ", regex="[0-9]{2}", **NUMBER_AFTER),
    Request("the cat, " * 4, **LOOPS),
    Request("日本の首都は<think>日本の首都は", thinking_budget=1),
]


def forced_calls(folder, *backend):
    """SmolLM2 has no format of its own, so it is held to three families'."""
    request = Request(NUMBER.prompt, tools=[ADD], tool_choice={"function": {"name": "add"}})
    done = []
    for family in ("qwen3", "qwen3-coder", "gemma4"):
        with LLM(folder, *backend, chat_format=family) as llm:
            done += llm.generate(request, greedy=True, max_tokens=80)
    return done


@pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
def test_greedy_equals_the_embedded_engine(engine, eos_zero_folder, tmp_path):
    # Only SGLang's grammar depends on which file declares EOS.
    folder = eos_zero_folder if engine == "sglang" else smol_folder()
    with serve(engine, folder, log=tmp_path / "log") as url, LLM(folder, engine, url) as llm:
        theirs = llm.generate(PROMPTS, logprobs=0, **SETTINGS)
        number, *constrained = llm.generate([NUMBER, *GRAMMARS], **SETTINGS)
        reasoned = llm.generate(REASONING, greedy=True, max_tokens=40) + forced_calls(
            folder, engine, url
        )
        if engine == "sglang":
            assert raw_sglang_ending(url, number.prompt_token_ids) == "length"
    with LLM(folder) as embedded:
        free = embedded.generate(PROMPTS, logprobs=0, **SETTINGS)
        held = embedded.generate(GRAMMARS, **SETTINGS)
        expected = embedded.generate(REASONING, greedy=True, max_tokens=40) + forced_calls(folder)
    assert [bool(each.inserted) for each in expected[:8]] == [1, 1, 1, 0, 0, 0, 0, 1]
    assert [each.finish_reason for each in expected[5:7]] == ["stop", "repetition"]
    assert all(each.message.tool_calls for each in expected[8:])
    for ours, other in zip(expected, reasoned, strict=True):
        assert (other.token_ids, other.inserted) == (ours.token_ids, ours.inserted)
        assert (other.text, other.finish_reason, other.approximate) == (
            ours.text,
            ours.finish_reason,
            [],
        )
    for ours, other in zip(free, theirs, strict=True):
        assert other.token_ids == ours.token_ids
        assert other.logprobs == pytest.approx(ours.logprobs, abs=1e-3)
    assert (number.text, number.token_ids[-1], number.finish_reason) == ("12345", 2, "stop")
    for ours, other in zip(held, constrained, strict=True):
        assert (other.token_ids, other.approximate) == (ours.token_ids, [])


def raw_sglang_ending(url, prompt):
    params = {"temperature": 0, "max_new_tokens": 16, "regex": "[0-9]+"}
    body = json.dumps({"input_ids": prompt, "sampling_params": params}).encode()
    request = urllib.request.Request(f"{url}/generate", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["meta_info"]["finish_reason"]["type"]


def test_raw_sglang_ends_its_grammar_after_the_doctors_fix(endstop, smol_checkpoint, tmp_path):
    (folder := tmp_path / "model").mkdir()
    assert endstop("doctor", smol_with_eos_zero(folder), "--fix", folder).status == 0
    with serve("sglang", folder, log=tmp_path / "log") as url:
        assert raw_sglang_ending(url, smol_checkpoint.render(NUMBER)) == "stop"
