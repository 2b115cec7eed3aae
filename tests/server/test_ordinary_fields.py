"""Each field of the SDKs' requests is honoured, harmless, or refused for its value."""

import json

import anthropic
import openai
import pytest

from tests.support.dialects import ROUTES, ask, body_of, events_in, user
from tests.support.families import TOOLS, call
from tests.support.speaker import Speaker, client_of, turn

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
HI, CHAT = [user("Hi")], ROUTES["chat"]
PLAIN = {ROUTES[name]: body_of(name, HI) for name in ROUTES} | {"/v1/completions": {"prompt": "Hi"}}
SDK_TYPES = [
    ("/v1/completions", openai.types.completion_create_params.CompletionCreateParamsBase),
    (CHAT, openai.types.chat.completion_create_params.CompletionCreateParamsBase),
    ("/v1/responses", openai.types.responses.response_create_params.ResponseCreateParamsBase),
    ("/v1/messages", anthropic.types.message_create_params.MessageCreateParamsBase),
    ("/v1/messages", anthropic.types.beta.message_create_params.MessageCreateParamsBase),
]
# Values that change nothing: defaults, and what only a hosted service would act on.
EVERYWHERE = {
    "user": "u",
    "metadata": {"a": "b"},
    "service_tier": "flex",
    "safety_identifier": "s",
    "prompt_cache_key": "k",
    "prompt_cache_retention": "24h",
    "store": False,
    "stream": False,
    "temperature": 1,
    "top_p": 1,
    "top_k": -1,
    "n": 1,
    "stop": [],
    "logit_bias": {},
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "seed": -1,
    "min_tokens": 0,
    "use_beam_search": False,
    "spaces_between_special_tokens": True,
    "priority": 0,
    "include_reasoning": True,
    "return_weight_versions": False,
    "return_token_offsets": False,
    "routed_experts_prompt_start": 0,
    "mm_payload": "tensors",
    "vllm_xargs": {},
    "guided_decoding_backend": "xgrammar",
    "stream_options": {"include_obfuscation": False},
    "logprobs": False,
    "echo": False,
    "unheard_of": None,
    "prompt_cache_options": {"mode": "implicit"},
}
HARMLESS = {
    "/v1/completions": {"best_of": 1, "echo": False, "suffix": "", "add_special_tokens": True},
    CHAT: {
        "modalities": ["text"],
        "verbosity": "low",
        "echo": False,
        "add_special_tokens": False,
        "prediction": {"type": "content", "content": "a"},
        "functions": [],
        "logprobs": False,
        "function_call": "none",
        "top_logprobs": 0,
        "parallel_tool_calls": True,
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "documents": [],
        "truncate_prompt_tokens": 999,
        "add_generation_prompt": True,
    },
    "/v1/responses": {
        "background": False,
        "include": ["reasoning.encrypted_content"],
        "max_tool_calls": 3,
        "text": {"verbosity": "low", "format": {"type": "text"}},
        "truncation": "auto",
        "reasoning": {"summary": "auto", "mode": "standard", "context": "auto", "new": None},
        "context_management": [],
        "image": {"context_compression": "auto"},
        "access_programs": {},
        "background_options": {},
        "storage_routing": {},
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "top_logprobs": 0,
    },
    "/v1/messages": {
        "cache_control": {"type": "ephemeral"},
        "inference_geo": "us",
        "speed": "fast",
        "thinking": {"type": "adaptive"},
        "output_config": {},
        "stop_sequences": [],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tool_choice": {"type": "auto"},
        "mcp_servers": [],
        "resumption": {"type": "disabled"},
    },
}


@pytest.fixture
def speaker():
    return Speaker("qwen3", lambda _: turn("Yes", "hm"))


@pytest.fixture
def client(speaker):
    with client_of(speaker) as client:
        yield client


@pytest.mark.parametrize(("route", "sdk_type"), SDK_TYPES)
def test_null_is_never_refused_and_no_field_is_unknown(client, route, sdk_type):
    for name in sdk_type.__annotations__.keys() - {"prompt", "messages", "input"}:
        assert client.post(route, json=PLAIN[route] | {name: None}).status_code == 200, name
        assert "Unknown" not in client.post(route, json=PLAIN[route] | {name: "?"}).text, name


@pytest.mark.parametrize("route", PLAIN)
def test_harmless_fields_change_nothing(client, speaker, route):
    client.post(route, json=PLAIN[route])
    for name, value in (EVERYWHERE | HARMLESS[route]).items():
        reply = client.post(route, json=PLAIN[route] | {name: value})
        assert reply.status_code == 200, reply.text
        first, last = speaker.samples[0], speaker.samples[-1]
        assert (last.prompt_token_ids, last.params) == (first.prompt_token_ids, first.params), name


@pytest.mark.parametrize(
    "fields",
    [
        {"modalities": ["text", "audio"]},
        {"audio": {"voice": "a"}},
        {"web_search_options": {}},
        {"echo": True},
        {"best_of": 2},
        {"allowed_token_ids": [1]},
        {"chat_template": "a"},
        {"vllm_xargs": {"a": 1}},
    ],
)
def test_a_value_that_asks_for_more_is_refused_by_name(client, fields):
    reply = client.post(CHAT, json=PLAIN[CHAT] | fields)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(f"{next(iter(fields))} is not supported")


def test_seed_minus_one_is_no_seed(server):
    body = {"max_tokens": 32, "seed": -1}
    for route, asked in [
        ("/v1/completions", body | {"prompt": "~" * 32}),
        ("/inference/v1/generate", {"token_ids": [126] * 32, "sampling_params": body}),
    ]:
        assert len({json.dumps(server.post(route, asked)["choices"]) for _ in range(3)}) == 3


def test_guided_fields_and_truncation_are_honoured(server):
    def text(**fields):
        body = {"prompt": "a" * 32, "temperature": 0, "max_tokens": 9} | fields
        return server.post("/v1/completions", body)["choices"][0]["text"]

    assert text(guided_choice=["x", "x"]) == text(guided_regex="x") == "x"
    assert text(guided_grammar='root ::= "y"') == "y"
    assert text(guided_json={"const": 7}) == text(guided_json='{"const": 7}') == "7"

    def kept(**fields):
        body = {"prompt": list(range(33, 43)) * 500, "max_tokens": 2, "return_token_ids": True}
        return server.post("/v1/completions", body | fields)["choices"][0]["prompt_token_ids"]

    assert kept(truncate_prompt_tokens=3) == [40, 41, 42]
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == [33, 34, 35]
    context = server.send("/v1/models")[1]["data"][0]["max_model_len"]
    assert len(kept(truncate_prompt_tokens=-1)) == context - 2


def test_a_truncated_prompt_in_a_session_is_a_root(client, speaker):
    ask(client, "chat", [*HI, ask(client, "chat", HI), user("More")], truncate_prompt_tokens=9)
    first, second = client.get("/sessions/s").json()["trajectories"]
    assert (len(first["turns"]), second["turns"][0]["start"]) == (1, 9)


@pytest.mark.parametrize("dialect", ROUTES)
def test_include_reasoning(client, dialect):
    assert ask(client, dialect, HI, include_reasoning=False) == turn("Yes")


def test_refusal_parts(client, speaker):
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I won't"}]}
    client.post(CHAT, json={"messages": [*HI, refused, *HI]})
    client.post("/v1/responses", json={"input": [*HI, refused, *HI]})
    assert ["I won't" in each for each in speaker.prompts] == [True, True]


def test_the_older_spelling_of_tools():
    speaker = Speaker("qwen3", lambda _: turn("", "", [call({"count": 1})]))
    body = {
        "messages": HI,
        "functions": [TOOLS[0]["function"]],
        "function_call": {"name": "look_up"},
    }
    with client_of(speaker) as client:
        [choice] = client.post(route := f"/sessions/s{CHAT}", json=body).json()["choices"]
        result = {"role": "function", "name": "look_up", "content": "Found"}
        body |= {"messages": [*HI, choice["message"], result], "stream": True}
        chunks = [each["choices"][0] for each in events_in(client.post(route, json=body).text)]
        [trajectory] = client.get("/sessions/s").json()["trajectories"]
    called = {"name": "look_up", "arguments": '{"count": 1}'}
    assert choice["message"] == {"role": "assistant", "content": None, "function_call": called}
    assert [c["delta"]["function_call"] for c in chunks if "function_call" in c["delta"]] == [
        called
    ]
    assert choice["finish_reason"] == chunks[-1]["finish_reason"] == "function_call"
    assert "<tool_response>\nFound" in speaker.prompts[-1]
    assert len(trajectory["turns"]) == 2
