"""/v1/responses and /v1/messages, through the official SDKs and against their types."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from endstop import EngineError
from endstop.diagnose.suite import run_suite
from endstop.server import stored_responses
from endstop.server.app import Limits
from tests.engines.declared import surprises
from tests.support.dialect_subject import PLAIN_TEMPLATE, DialectSubject
from tests.support.dialects import ROUTES, ask, body_of, events_in, user
from tests.support.families import MAIN, MODELS, TOOLS, call
from tests.support.served import served
from tests.support.speaker import Speaker, client_of, on_a_port, turn, weather_agent

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
HI = [user("Hi")]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NEW = ["responses", "messages"]


def saying(said, family="qwen3", **options):
    return Speaker(family, lambda _: said, **options)


def weather_in(city):
    return {"Paris": "21 degrees", "Köln": "17 degrees"}[city]


@pytest.fixture(scope="module")
def weather():
    with on_a_port(Speaker("qwen3", weather_agent), Limits("sesame")) as server:
        yield server


def check_recorded(server, session):
    _, recorded = server.send(f"/sessions/{session}", headers={"x-api-key": "sesame"})
    [trajectory] = recorded["trajectories"]
    assert [each["in_loss"] for each in trajectory["turns"]] == [True] * 3


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("in_a_session", [False, True])
def test_a_tool_loop_with_openais_sdk(weather, in_a_session, stream, by_id):
    session = f"openai-{stream}-{by_id}"
    url = weather.url + f"/sessions/{session}" * in_a_session
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame")
    tool = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": True}
    asked = {"model": "m", "instructions": "Be brief", "tools": [tool], "input": [user("Weather?")]}
    while True:
        if stream:
            with client.responses.stream(**asked) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**asked)
        results = [
            {"type": "function_call_output", "call_id": each.call_id}
            | {"output": weather_in(**json.loads(each.arguments))}
            for each in reply.output
            if each.type == "function_call"
        ]
        if not results:
            break
        earlier = [] if by_id else asked["input"] + reply.output
        asked |= {"input": earlier + results, "previous_response_id": reply.id if by_id else None}
    assert (reply.output_text, reply.status) == ("It is 21 degrees and 17 degrees.", "completed")
    assert reply.output[0].content[0].text == "I have both."
    if in_a_session:
        check_recorded(weather, session)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("in_a_session", [False, True])
def test_a_tool_loop_with_anthropics_sdk(weather, in_a_session, stream):
    session = f"anthropic-{stream}"
    url = weather.url + f"/sessions/{session}" * in_a_session
    client, reasons = anthropic.Anthropic(base_url=url, api_key="sesame"), []
    asked = {"model": "m", "system": "Be brief", "messages": [user("Weather?")]}
    asked["tools"] = [{"name": "get_weather", "input_schema": CITY}]
    while "end_turn" not in reasons:
        count = client.messages.count_tokens(**asked).input_tokens
        if stream:
            with client.messages.stream(**asked, max_tokens=999) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**asked, max_tokens=999)
        assert reply.usage.input_tokens == count
        reasons.append(reply.stop_reason)
        results = [
            {"type": "tool_result", "tool_use_id": each.id, "content": weather_in(**each.input)}
            for each in reply.content
            if each.type == "tool_use"
        ]
        asked["messages"] += [{"role": "assistant", "content": reply.content}, user(results)]
    assert reasons == ["tool_use", "tool_use", "end_turn"]
    assert reply.content[0].thinking == "I have both."
    assert reply.content[1].text == "It is 21 degrees and 17 degrees."
    assert [each.display_name for each in client.models.list()] == ["m"]
    if in_a_session:
        check_recorded(weather, session)


@pytest.mark.parametrize("max_tokens", [4, 30, 4000])
def test_every_reply_and_event_has_the_sdks_type(max_tokens):
    said = turn("Let me see", "I think so", [call({"count": 1}), call({"text": "é"})])
    shown = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    with client_of(saying(said)) as client:
        whole, streamed, message, events = (
            client.post(ROUTES[d], json=body_of(d, HI, TOOLS, max_tokens, stream=s, **more)).text
            for d, more in (("responses", shown), ("messages", {}))
            for s in (False, True)
        )
    anthropic.types.Message.model_validate_json(message, strict=True)
    for event in events_in(events):
        TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
        assert f"event: {event['type']}\n" in events
    whole = Response.model_validate_json(whole)
    parsed = [*map(TypeAdapter(ResponseStreamEvent).validate_python, events_in(streamed))]
    assert [each.sequence_number for each in parsed] == list(range(len(parsed)))
    assert whole.status == ("completed" if max_tokens == 4000 else "incomplete")
    assert (parsed[-1].type, parsed[-1].response.usage) == (f"response.{whole.status}", whole.usage)
    deltas = [each.delta for each in parsed if each.type == "response.output_text.delta"]
    assert "".join(deltas) == whole.output_text == parsed[-1].response.output_text
    assert [each.type for each in parsed[-1].response.output] == [e.type for e in whole.output]
    texts = [each.content[0] for each in whole.output if each.type == "message"]
    assert [len(each.logprobs) for each in texts] == [whole.usage.output_tokens] * len(texts)


@pytest.mark.parametrize("name", MAIN)
def test_the_three_dialects_give_one_prompt_and_one_reply(name):
    called = turn("", "hm", [call(json.dumps({"text": "é"}, ensure_ascii=False))])
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Found"}
    messages = [{"role": "system", "content": "Be"}, *HI, turn("Yes"), user("So?"), called, result]
    speaker = saying(turn("", "so", [call({"count": 2})]), name)
    with client_of(speaker) as client:
        options = {"session": None, "chat_template_kwargs": MODELS[name].arguments}
        replies = [
            ask(client, d, messages, TOOLS, stream=s, **options) for d in ROUTES for s in (0, 1)
        ]
    assert replies == replies[:1] * 6
    assert len(set(speaker.prompts)) == 1


@pytest.mark.parametrize("dialect", NEW)
def test_the_contract_suite(dialect, plain_server, probe_checkpoint):
    findings = list(run_suite(DialectSubject(probe_checkpoint, plain_server.url, dialect)))
    left_out = [each for each in findings if each.status == "left out"]
    assert surprises([each for each in findings if each not in left_out], set()) == []
    assert {each.group for each in left_out} == {"derender", "seeds", "logprobs"}
    assert len(left_out) == {"responses": 7, "messages": 13}[dialect]


@pytest.fixture(scope="module")
def plain_server(probe_folder, tmp_path_factory):
    (template := tmp_path_factory.mktemp("plain") / "plain.jinja").write_text(PLAIN_TEMPLATE)
    with served(probe_folder, "--chat-template", f"@{template}", "--no-reasoning") as running:
        yield running


@pytest.mark.parametrize(
    ("fields", "context", "reason", "sequence"),
    [
        ({}, 999, "end_turn", None),
        ({"stop_sequences": ["WX"]}, 999, "stop_sequence", "WX"),
        ({"max_tokens": 2}, 999, "max_tokens", None),
        ({}, 22, "model_context_window_exceeded", None),
    ],
)
def test_anthropics_stop_reasons(fields, context, reason, sequence):
    with client_of(saying("QWXYZJKQWXYZJK<|im_end|>", context_length=context)) as client:
        reply = client.post("/v1/messages", json=body_of("messages", HI, **fields)).json()
    assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)


def test_reasoning_is_counted_bounded_and_turned_off():
    speaker = saying("<think>QWXYZ</think>JK<|im_end|>")
    with client_of(speaker) as client:
        usage = client.post("/v1/responses", json={"input": "Hi"}).json()["usage"]
        assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (
            10,
            7,
        )
        bounded = {"thinking": {"type": "enabled", "budget_tokens": 2}}
        reply = client.post("/v1/messages", json=body_of("messages", HI, **bounded)).json()
        assert (reply["content"][0]["thinking"], reply["endstop"]["inserted"]) == ("QW", [3])
        hidden = {"type": "adaptive", "display": "omitted"}
        assert ask(client, "messages", HI, thinking=hidden) == turn("JK")
        ask(client, "messages", HI, thinking={"type": "disabled"})
        ask(client, "responses", HI, reasoning={"effort": "none"})
        ask(client, "chat", HI, reasoning_effort="none")
        ask(
            client, "chat", HI, reasoning_effort="none", chat_template_kwargs={"enable_thinking": 1}
        )
    assert [each.endswith("</think>\n\n") for each in speaker.prompts[-5:]] == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("dialect", ROUTES)
def test_a_reply_format_leaves_the_model_free_to_reason_and_to_call(dialect, name):
    form = {"type": "json_schema", "name": "city", "schema": CITY}
    fields = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": form}},
        "responses": {"text": {"format": form}},
        "messages": {"output_config": {"format": form}},
    }[dialect] | {"chat_template_kwargs": MODELS[name].arguments}
    turns = [turn("", "hm", [call({"count": 1})]), turn('{"city": "Paris"}', "hm"), turn("Paris")]
    with client_of(Speaker(name, lambda _: turns.pop(0))) as client:
        replies = [
            client.post(ROUTES[dialect], json=body_of(dialect, HI, TOOLS, **fields)) for _ in "abc"
        ]
    assert ['"grammar_complete":true' in each.text for each in replies] == [True, True, False]
    assert ("call_" in replies[0].text, "Paris" in replies[1].text) == (True, True)


def test_each_sdk_gets_its_own_errors(weather):
    def both(kind, key="sesame", model="m", content="Hi"):
        options = {"api_key": key, "max_retries": 0}
        client = openai.OpenAI(base_url=f"{weather.url}/v1", **options)
        with pytest.raises(getattr(openai, kind)) as by_openai:
            client.responses.create(model=model, input=content)
        client = anthropic.Anthropic(base_url=weather.url, **options)
        with pytest.raises(getattr(anthropic, kind)) as by_anthropic:
            client.messages.create(model=model, max_tokens=9, messages=[user(content)])
        anthropic.types.ErrorResponse.model_validate(by_anthropic.value.body)
        assert by_openai.value.request_id != by_anthropic.value.request_id is not None
        return by_openai.value, by_anthropic.value.body["error"]

    assert both("AuthenticationError", key="wrong")[1]["type"] == "authentication_error"
    assert both("NotFoundError", model="claude-sonnet-5")[1]["type"] == "not_found_error"
    by_openai, by_anthropic = both("BadRequestError", content="Q" * 70_000)
    assert by_openai.code == "context_length_exceeded"
    assert by_anthropic["message"].startswith("prompt is too long: 700")
    assert "This model's maximum context length is 65536 tokens" in by_openai.message


def test_a_stream_that_fails_raises_in_each_sdk():
    class Failing(Speaker):
        async def generate(self, job):
            async for chunk in super().generate(job):
                yield chunk
                raise EngineError("It broke.")

    with on_a_port(Failing("qwen3", lambda _: turn("A long answer"))) as server:
        client = openai.OpenAI(base_url=f"{server.url}/sessions/s/v1", api_key="none")
        with pytest.raises(openai.APIError, match="It broke"):
            list(client.responses.create(model="m", input="Hi", stream=True))
        client = anthropic.Anthropic(base_url=f"{server.url}/sessions/s", api_key="none")
        with pytest.raises(anthropic.APIStatusError, match="It broke"):
            list(client.messages.create(model="m", max_tokens=99, messages=HI, stream=True))
        assert server.send("/sessions/s")[1]["trajectories"] == []


IMAGE = {"type": "image", "source": {"type": "url", "url": "http://localhost/a.png"}}


@pytest.mark.parametrize(
    ("dialect", "fields", "cause"),
    [
        ("responses", {"tools": [{"type": "web_search"}]}, "no hosted"),
        ("responses", {"tools": [{"type": "custom", "name": "a"}]}, "as a function"),
        ("responses", {"input": [user([{"type": "input_image", "image_url": "a"}])]}, "Images"),
        ("responses", {"input": [{"type": "web_search_call", "id": "a"}]}, "no hosted"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "Send it whole"),
        ("responses", {"input": [{"content": "a"}]}, "needs a 'role'"),
        ("responses", {"input": []}, "empty"),
        ("responses", {"background": True}, "background is not supported"),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens should be"),
        ("responses", {"previous_response_id": "resp_1"}, "not found"),
        ("responses", {"n": 2}, "one sample"),
        ("responses", {"tool_choice": {"type": "file_search"}}, "tool_choice should be"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "no hosted"),
        ("messages", {"messages": [user([IMAGE])]}, "Images"),
        ("messages", {"messages": [user([{"type": "tool_result", "content": [IMAGE]}])]}, "Images"),
        ("messages", {"messages": [{"role": "tool", "content": "a"}]}, "the role user"),
        ("messages", {"max_tokens": 0}, "max_tokens should be"),
        ("messages", {"tool_choice": {"type": "tool", "name": "a"}}, "not in tools"),
        ("messages", {"context_management": {"edits": [{"type": "compact_1"}]}}, "compact_1"),
        ("messages", {"stop": "a", "stop_sequences": ["b"]}, "given twice"),
        ("chat", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "as a function"),
        ("chat", {"tool_choice": "always"}, "tool_choice should be"),
    ],
)
def test_what_cannot_be_done_is_a_clear_400(dialect, fields, cause):
    with client_of(saying("Hi")) as client:
        reply = client.post(ROUTES[dialect], json=body_of(dialect, HI) | fields)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text


def test_stored_responses_are_bounded_and_keep_no_instructions(monkeypatch):
    monkeypatch.setattr(stored_responses, "MAX_BYTES", 3000)
    speaker = saying(turn("One"))

    def after(previous, **fields):
        body = {"input": "Q" * 300, "previous_response_id": previous} | fields
        return client.post("/v1/responses", json=body).json().get("id")

    with client_of(speaker) as client:
        first = after(None, instructions="Whisper")
        second = after(first, instructions="Shout")
        assert ("Whisper" in speaker.prompts[-1], speaker.prompts[-1].count("Q" * 300)) == (
            False,
            2,
        )
        assert after(after(second, store=False)) is None
        last = after(after(second))
        assert (after(first), bool(after(last))) == (None, True)
