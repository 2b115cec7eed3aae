"""Whatever a call's grammar lets a model write is read as a valid call."""

import asyncio
import json
import random

import jsonschema
import numpy as np
import pytest

from endstop import LLM, ApproximateWarning, Completion, Request, SettingError
from endstop.grammar.cache import GrammarCache
from endstop.prepare import prepare
from tests.support.families import MAIN, MODELS, USER, as_sampled, call, checkpoint_of

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")


def tool(name, properties, strict=True, **more):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:2], **more}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


HEAT = tool(
    "heat",
    {
        "unit": {"$ref": "#/$defs/Unit"},
        "degrees": {"type": "integer", "minimum": 3, "maximum": 40},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "on": {"type": ["boolean", "null"]},
    },
    **{"$defs": {"Unit": {"enum": ["C", "F"]}}},
)
WEIGH = tool(
    "weigh",
    {
        "unit": {"$ref": "#/$defs/Unit"},
        "parts": {"type": "array", "maxItems": 2, "items": {"$ref": "#/definitions/Part"}},
        "note": {"type": "string", "maxLength": 4},
    },
    **{"$defs": {"Unit": {"enum": ["kg", 7]}}},
    definitions={"Part": {"properties": {"z": {"const": "é"}, "a": {"type": "null"}}}},
)
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in (HEAT, WEIGH)}


def prepared(name, has_ids=True, tools=(HEAT, WEIGH), **options):
    checkpoint = checkpoint_of(name, has_ids)
    request = Request([USER], tools=tools, chat_template_kwargs=MODELS[name].arguments, **options)
    sample = prepare(checkpoint, 1 << 20, request).sample
    return checkpoint, sample, asyncio.run(GrammarCache(checkpoint).get(sample.params))


def walk(checkpoint, sample, grammar, rng):
    """Random allowed tokens, with a taste for markers."""
    cursor, output = grammar.cursor(sample), []
    markers = [*map(checkpoint.encode, filter(None, checkpoint.chat_format.family.texts))]
    while True:
        allowed = cursor.allowed(True)
        if allowed[min(sample.stop_set)] and rng.random() < 0.3:
            return [*output, min(sample.stop_set)]
        allowed[list(sample.stop_set)] = False
        wanted = rng.choice(markers) if rng.random() < 0.5 else []
        if not allowed.any():
            return [*output, min(sample.stop_set)]
        for token in wanted or [rng.choice(np.flatnonzero(allowed).tolist())]:
            if token in sample.stop_set or not cursor.try_consume(token):
                break
            output.append(token)


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    ("options", "names", "counts"),
    [
        ({"tool_choice": "required"}, {"heat", "weigh"}, range(1, 99)),
        ({"tool_choice": {"type": "function", "function": {"name": "weigh"}}}, {"weigh"}, [1]),
        ({"parallel_tool_calls": False}, {"heat", "weigh"}, [0, 1]),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [HEAT]},
                }
            },
            {"heat"},
            range(99),
        ),
    ],
)
def test_walks_are_valid_calls(name, has_ids, options, names, counts):
    (checkpoint, sample, grammar), rng = prepared(name, has_ids, **options), random.Random(0)
    for _ in range(8):
        output = walk(checkpoint, sample, grammar, rng)
        message, text = sample.reply.stream(0).feed(output, "stop"), checkpoint.text_of(output)
        assert (len(message.tool_calls) in counts, message.failed_calls) == (True, []), text
        for each in message.tool_calls:
            assert each.name in names, text
            jsonschema.validate(each.arguments, SCHEMAS[each.name])


@pytest.mark.parametrize("name", MAIN)
def test_strict_holds_only_the_strict_tool_and_leaves_content_free(name):
    loose = tool("loose", {"a": {"type": "integer"}}, strict=False)
    checkpoint, _, grammar = prepared(name, tools=[HEAT, loose])

    def admits(content, *calls):
        turn = {"role": "assistant", "content": content, "reasoning_content": "hm"}
        text = as_sampled(name, turn | ({"tool_calls": list(calls)} if calls else {}))
        return grammar.is_satisfied_by(checkpoint.encode(text)[:-1], 0)

    words = "So." * MODELS[name].content_beside_calls
    assert admits('No call: {"a": 1} <b>')
    assert admits(words, call({"unit": "C", "degrees": 4}, "heat"))
    assert admits(words, call({"b": ["any"]}, "loose"))
    assert not admits(words, call({"unit": "kg", "degrees": 4}, "heat"))
    assert not admits(words, call({"unit": "C"}, "heat"))


def test_a_model_of_an_unknown_family_is_forced_to_bare_json(smol):
    request = Request([USER], tools=[HEAT], tool_choice="required", greedy=True, max_tokens=99)
    [done] = smol.generate(request)
    [found] = done.message.tool_calls
    assert json.loads(done.text) == {"name": "heat", "arguments": found.arguments}
    assert done.grammar_complete


def test_what_a_tools_grammar_leaves_out_is_declared_and_judged(probe_checkpoint):
    twice = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    request = Request([USER], tools=[tool("f", {"a": twice})], tool_choice="required", greedy=True)
    request.parallel_tool_calls = False
    with LLM(probe_checkpoint) as llm, pytest.warns(ApproximateWarning, match="uniqueItems"):
        [done] = llm.generate(request)
    assert done.message.tool_calls[0].arguments == {"a": [1, 1]}
    assert (done.approximate, done.grammar_complete) == (["json_schema"], False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": {"function": {"name": "cool"}}}, "'cool', which is not in tools"),
        ({"tool_choice": "any"}, "should be none, auto"),
        ({"tool_choice": "required", "tools": []}, "names no function"),
        ({"tool_choice": "required", "regex": "a"}, "cannot go with a constraint"),
        ({"tools": [tool("f", {"a": {"$ref": "#/no"}})]}, "for 'f', .ref"),
        ({"tools": [tool("f", {"a": False})]}, "for 'f', no value satisfies"),
    ],
)
def test_bad_choices_are_named(options, message):
    with pytest.raises(SettingError, match=message):
        prepared("qwen3", **options)


@pytest.mark.parametrize(
    ("function", "fits", "misfits"),
    [
        ({}, "{}", '{"a": 1}'),
        ({"input_schema": {"properties": {"a": {}}, "required": ["a"]}}, '{"a": 1}', "{}"),
    ],
)
def test_a_tool_with_no_parameters_or_with_anthropics(function, fits, misfits):
    tools = [{"name": "f", **function}]
    checkpoint, _, grammar = prepared("qwen3", tools=tools, tool_choice="required")
    texts = [f'<tool_call>{{"name": "f", "arguments": {a}}}</tool_call>' for a in (fits, misfits)]
    assert [grammar.is_satisfied_by(checkpoint.encode(text), 0) for text in texts] == [True, False]


def test_a_stored_forced_call_is_read_though_its_markers_were_spelled():
    checkpoint, sample, grammar = prepared("qwen3", tools=[{"name": "f"}], tool_choice="required")
    text = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    spelled = [token for letter in text for token in checkpoint.encode(letter)]
    assert grammar.is_satisfied_by(spelled, 0)
    fields = {"text": text, "finish_reason": "length", "stop_reason": None, "token_ids": spelled}
    for complete, calls in ((True, 1), (None, 0)):
        stored = Completion(
            **fields, prompt_token_ids=sample.prompt_token_ids, grammar_complete=complete
        )
        assert len(checkpoint.chat_format.parse(stored).tool_calls) == calls
