import json
import math
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from endstop.diagnose.case import Staged
from endstop.diagnose.cases import CASES
from endstop.diagnose.probe import Probe
from endstop.diagnose.suite import run_suite
from tests.engines.behaviours import script
from tests.engines.declared import surprises
from tests.support.openai_llm import OpenAiLLM
from tests.support.served import comparable, served

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"enum": [{"a": 1}]}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": "é</tool_call>"}}\n</tool_call>'


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_openai_client_passes_the_suite(server, probe_checkpoint, asynchronous):
    assert surprises(run_suite(OpenAiLLM(probe_checkpoint, server.url, asynchronous)), set()) == []


@pytest.mark.parametrize("stream", [False, True])
def test_three_calls_give_the_one_call_reply_for_every_case(
    server, renderer, probe_checkpoint, stream
):
    probe = Probe(probe_checkpoint)
    shown = {"logprobs": 1, "return_token_ids": True, "stream": stream, "seed": 0}
    shown["stream_options"] = {"include_usage": True}
    for staged in (Staged(case, probe) for case in CASES):
        body = {"prompt": staged.prompt, **staged.settings, **shown}
        split = renderer.in_three_calls(server, "/v1/completions", body)
        assert comparable(split) == comparable(server.post("/v1/completions", body)), (
            staged.case.name
        )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "/v1/completions",
            {"prompt": script("~界"), "echo": True, "logprobs": 2, "max_tokens": 4},
        ),
        ("/v1/completions", {"prompt": script("~"), "echo": True, "logprobs": 0, "max_tokens": 0}),
        ("/v1/completions", {"prompt": script("~~"), "beam_width": 2, "max_tokens": 2}),
        ("/v1/chat/completions", {"messages": HELLO, "tools": TOOLS, "choice": [f"Hi\n{CALL}"]}),
        (
            "/v1/chat/completions",
            {"messages": HELLO, "max_tokens": 9, "logprobs": True, "stop": "ll"},
        ),
    ],
)
def test_three_calls_with_echo_beams_and_parsers(server, renderer, route, body, stream):
    body = body | {"seed": 1, "stream": stream}
    assert comparable(renderer.in_three_calls(server, route, body)) == comparable(
        server.post(route, body)
    )


def test_derender_replays_ids_or_takes_the_text_given(server, renderer):
    request = {"prompt": "x", "stop": ["\n"], "min_tokens": 2}
    choice = {"token_ids": list(b"a\nb\nc"), "finish_reason": "length"}

    def derendered(choice):
        body = {"completion_request": request, "generate_responses": [{"choices": [choice]}]}
        reply = renderer.post("/v1/completions/derender", body)
        assert reply["usage"]["completion_tokens"] == 5
        return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]

    assert derendered(choice) == ("a\nb", "stop")
    assert derendered(choice | {"output_text": "given"}) == ("given", "stop")
    body = {"token_ids": script("ab"), "sampling_params": {"stop": ["b"]}}
    assert server.post("/inference/v1/generate", body)["choices"][0]["output_text"] == "a"
    assert renderer.send("/inference/v1/generate", body)[0] == 404


def test_many_prompts_with_n_and_echo(server):
    prompts = [script("a"), [126] * 32 + [66]]
    body = {
        "prompt": prompts,
        "n": 2,
        "max_tokens": 1,
        "echo": True,
        "logprobs": 0,
        "temperature": 0,
    }
    reply = server.post("/v1/completions", body)
    assert [(each["index"], each["text"][-2:]) for each in reply["choices"]] == [
        *enumerate(["-a", "-a", "BA", "BA"])
    ]
    logprobs = reply["choices"][3]["logprobs"]["token_logprobs"]
    assert logprobs[0] is None
    assert logprobs[-2:] == pytest.approx([math.log(0.25), math.log(0.4)], abs=1e-4)
    assert reply["usage"] == {"prompt_tokens": 65, "completion_tokens": 4, "total_tokens": 69}


def test_echo_with_no_new_tokens_scores_the_prompt(server):
    body = {"prompt": [126] * 32 + [66], "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = server.post("/v1/completions", body)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("~" * 32 + "B", "length")
    assert choice["logprobs"]["token_logprobs"][32:] == pytest.approx([math.log(0.25)], abs=1e-4)
    assert reply["usage"]["completion_tokens"] == 0


def test_one_model_is_retrieved_by_name(server):
    models = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").models
    [listed] = models.list()
    assert models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError):
        models.retrieve("another")


def test_a_body_that_is_not_json_says_where(server):
    status, reply = server.send("/v1/completions", b'{"prompt":')
    assert status == 400
    assert re.fullmatch(r"The body is not JSON: .* at character 10\.", reply["error"]["message"])


def test_tool_calls_through_the_openai_client(server, probe_folder):
    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
    request = {
        "model": probe_folder.name,
        "messages": HELLO,
        "tools": TOOLS,
        "logprobs": True,
        "user": "me",
    }
    request |= {"temperature": 0, "extra_body": {"choice": [f"Sure.\n{CALL}\n{CALL}"]}}
    [whole] = chat.create(**request).choices
    with chat.stream(**request) as stream:
        [joined] = stream.get_final_completion().choices
    for choice in (whole, joined):
        assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
        calls = [json.loads(call.function.arguments) for call in choice.message.tool_calls]
        assert calls == [{"a": "é</tool_call>"}] * 2
        assert len(choice.logprobs.content) == len(whole.message.generation_token_ids)
    [cut] = chat.create(**request, max_tokens=25).choices
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content.startswith("Sure.\n<tool_call>")
    [forced] = chat.create(**request | {"extra_body": None}, tool_choice="required").choices
    assert forced.message.tool_calls[0].function.arguments == '{"a": 1}'


def test_reasoning_is_split_off(server, probe_checkpoint):
    # The probe repeats the prompt's last 32 tokens, which end with the assistant's opening.
    said, opening = (
        "<think>a</think>b",
        len(probe_checkpoint.encode("<|im_end|>\n<|im_start|>assistant\n")),
    )
    content = said + "-" * (32 - opening - len(probe_checkpoint.encode(said)))
    body = {"messages": [{"role": "user", "content": content}], "stop": "-", "temperature": 0}
    message = server.post("/v1/chat/completions", body)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("a", "b")


def test_a_three_turn_tool_conversation_keeps_its_tokens(server, probe_checkpoint):
    messages, seen = list(HELLO), []
    gym = {"logprobs": True, "top_logprobs": 0, "return_tokens_as_token_ids": True, "tools": TOOLS}
    # Neither the odd spacing nor "ab" as two tokens would survive rendering the chat again.
    said = f"root ::= Token(97) Token(98) {json.dumps('  ' + CALL, ensure_ascii=False)}"
    for turn in range(3):
        tokenized = server.post("/tokenize", {"messages": messages, "tools": TOOLS})["tokens"]
        reply = server.post(
            "/v1/chat/completions",
            {"messages": messages, "grammar": said, "stop_token_ids": [], **gym},
        )
        message = reply["choices"][0]["message"]
        prompt, generated = message["prompt_token_ids"], message["generation_token_ids"]
        assert prompt == tokenized
        assert prompt[: len(seen)] == seen
        assert len(message["generation_log_probs"]) == len(generated)
        if turn:
            inserted = probe_checkpoint.text_of(prompt[len(seen) :])
            assert inserted == "\n<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n"
        seen = prompt + generated
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "2"}
        messages += [message, result]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": [1] * 4096}, 400, "context length"),
        ({"max_tokens": 0}, 400, "max_completion_tokens should be"),
        ({"regex": "(context length"}, 400, "cannot be compiled"),
        ({"stop": ["context length", 5]}, 400, "stop should be"),
        ({"zzz": 1}, 400, "Choose from: max_completion_tokens, min_tokens"),
        ({"top_kk": 1}, 400, "Did you mean 'top_k'"),
        ({"prompt": "\ud800"}, 400, "surrogate"),
        ({"prompt": [999]}, 400, "outside"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"model": "another"}, 404, "another"),
    ],
)
def test_errors_have_openais_shape_and_only_overflow_has_gyms_words(
    server, body, status, message, stream
):
    actual, reply = server.send("/v1/completions", {"prompt": "a", "stream": stream} | body)
    assert (actual, set(reply["error"])) == (status, {"message", "type", "param", "code"})
    assert message in reply["error"]["message"]
    assert bool(re.search("context length|max_tokens", json.dumps(reply))) == (
        message == "context length"
    )


def test_an_error_in_mid_stream_is_an_event(server):
    body = {"prompt": "a", "regex": "ab;", "stop_token_ids": [59], "stream": True}
    *tokens, last = server.post("/v1/completions", body)
    assert "".join(event["choices"][0]["text"] for event in tokens) == "ab"
    assert "id 59" in last["error"]["message"]


@pytest.mark.parametrize("policy", ["default", "enforce"])
def test_the_config_on_the_http_path(probe_folder, tmp_path, policy):
    config = tmp_path / "config.yaml"
    config.write_text("temperature: 0.7\ntop_p: 0.9\nval_temperature: 0\nstop: [a]")
    flags = ["--render-only", "--config", config, "--request-params", policy]
    with served(probe_folder, *flags, without_torch=True) as server:

        def values(**settings):
            status, reply = server.send("/v1/completions/render", {"prompt": "x", **settings})
            params = reply[0]["sampling_params"] if status == 200 else {}
            return [params.get(name, status) for name in ("temperature", "top_p", "stop")]

        assert values(stop="b", top_k=-1) == [0.7, 0.9, ["a", "b"]]
        assert values(temperature=0, top_p=0.9) == [0, 1, ["a"]]
        assert values(temperature=0.7, top_p=1) == (
            [400] * 3 if policy == "enforce" else [0.7, 1, ["a"]]
        )


def test_the_docs_curl_examples_work(server):
    page = (Path(__file__).parents[2] / "docs/server.md").read_text()
    examples = re.findall(r"^```sh\n(curl .*?)^```", page, re.S | re.M)
    assert len(examples) >= 3
    for example in examples:
        command = example.replace("http://127.0.0.1:8000", server.url).replace(
            "curl ", "curl --fail "
        )
        subprocess.run(["bash", "-o", "pipefail", "-c", command], check=True, capture_output=True)


def test_schemathesis_finds_no_server_error(probe_folder, tmp_path):
    with served(probe_folder, "--max-model-len", 96, "--admin-key", "sesame") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        options = "--checks not_a_server_error --max-examples 40 --seed 0 --phases fuzzing"
        # After a pause, every other route would wait for as long as it is told to.
        options += " --suppress-health-check all --exclude-path /pause --header x-api-key:sesame"
        done = subprocess.run(
            [*command, *options.split()], cwd=tmp_path, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout[-5000:]
