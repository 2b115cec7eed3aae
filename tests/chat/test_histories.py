"""Histories as clients send them, on every family's template."""

import json
import warnings

import pytest
from openai.types.chat import ChatCompletionMessage

from endstop import ChatWarning, Checkpoint, Conversation, PromptError, Request
from tests.support.families import (
    MAIN,
    MODELS,
    TEMPLATES,
    TOOLS,
    USER,
    as_sampled,
    by_the_template,
    call,
    checkpoint_of,
    completion_of,
    folder_of,
    results_of,
)

TURN = {"role": "assistant", "content": "", "tool_calls": [call({"text": "é"})]}
RESULT = {"role": "tool", "tool_call_id": "call00000", "content": "RESULT"}


def render(name, messages, tools=TOOLS, **options):
    """The text, and the warnings other than of what a template does not show of `TOOLS`."""
    checkpoint = name if isinstance(name, Checkpoint) else checkpoint_of(name)
    arguments = MODELS[name].arguments if name in MODELS else None
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", ChatWarning)
        token_ids = checkpoint.render(
            Request(messages, tools=tools, chat_template_kwargs=arguments, **options)
        )
    messages = [str(each.message) for each in seen]
    usual = "does not show" if "look_up" in str(tools) else "does not show tools"
    return checkpoint.text_of(token_ids), [m for m in messages if usual not in m]


@pytest.mark.parametrize("name", MODELS)
def test_each_spelling_of_one_history_gives_the_templates_prompt(name):
    as_text = [call('{"text": "é"}' if MODELS[name].text_arguments else '{"text":"\\u00e9"}')]
    nulls = dict.fromkeys(("content", "reasoning", "refusal", "function_call", "audio", "name"))
    turns = [
        TURN | {"tool_calls": as_text},
        nulls | {"role": "assistant", "tool_calls": as_text, "reasoning_content": ""},
        TURN | {"content": [], "tool_calls": [{"name": "look_up", "arguments": {"text": "é"}}]},
        ChatCompletionMessage(role="assistant", tool_calls=as_text),
    ]
    parts = {"content": [{"type": "text", "text": "RESULT"}]}
    tools = [{"type": "function", "function": t["function"] | {"strict": None}} for t in TOOLS]
    for turn in turns:
        history = [USER | {"tool_calls": None}, turn, RESULT | parts]
        assert render(name, history, tools) == (by_the_template(name, [USER, TURN, RESULT]), [])


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].text_arguments])
def test_a_template_that_reads_text_gets_the_arguments_as_they_were_sent(name):
    sent = '{"text":"\\u00e9",  "count":1.0}'
    text, seen = render(name, [USER, TURN | {"tool_calls": [call(sent)]}, RESULT])
    assert (sent in text, seen) == (True, [])


def assistant(**fields):
    return {"role": "assistant", "content": "", **fields}


ODD_HISTORIES = [
    [{"role": "developer", "content": "KEPT1"}, USER],
    [{"role": "system", "content": "KEPT1"}, {"role": "developer", "content": "KEPT2"}, USER],
    [USER, assistant(content="a"), {"role": "system", "content": "KEPT1"}, USER],
    [
        USER,
        assistant(),
        USER | {"content": None},
        assistant(tool_calls=[]),
        USER | {"content": "KEPT1"},
    ],
    [USER, assistant(reasoning="only"), USER | {"content": "KEPT1"}],
    [USER, assistant(content=None, refusal="KEPT1"), USER],
    *(
        [USER, assistant(tool_calls=[call(each)]), RESULT | {"content": "KEPT1"}]
        for each in ("", None, "null", '{"a": "\\ud83d"}')
    ),
    *([USER, assistant(tool_calls=[call(each)]), RESULT] for each in ('{"KEPT1', '["KEPT1"]')),
    [USER, TURN, RESULT | {"content": {"a": "KEPT1"}}],
    [USER, TURN, RESULT | {"content": None}],
    [USER, assistant(content="<tool_call>KEPT1"), RESULT | {"content": "KEPT2"}],
    [USER, assistant(content="<|channel|>analysis<|message|>a"), USER | {"content": "KEPT1"}],
    [
        USER,
        assistant(tool_calls=[call({"a": "KEPT1"}), call({"a": "KEPT2"}, number=1)]),
        RESULT | {"content": "KEPT3"},
        RESULT | {"content": "KEPT4", "tool_call_id": "call00001"},
    ],
]


@pytest.mark.parametrize("name", MODELS)
def test_odd_histories_render_with_all_their_text(name):
    for history in ODD_HISTORIES:
        text, _ = render(name, history, [{"type": "function", "function": {"name": "look_up"}}])
        for number in range(1, json.dumps(history).count("KEPT") + 1):
            assert f"KEPT{number}" in text, history


@pytest.mark.parametrize("name", [*MODELS, "deepseek_r1_distill"])
def test_text_that_a_template_leaves_out_is_warned_of(name):
    checkpoint = name
    if name not in MODELS:
        template = (TEMPLATES / f"{name}.jinja").read_text()
        checkpoint = Checkpoint.load(folder_of("deepseekv3"), chat_template=template)
    later = [USER, assistant(content="b"), USER]
    for history in [
        [USER, TURN | {"content": "SAID", "reasoning": "hm"}, RESULT],
        [USER, TURN, RESULT, TURN | {"content": "SAID"}, RESULT, *later[1:]],
        [USER, assistant(content="SAID </think> b", reasoning="hm"), *later],
        [USER, assistant(tool_calls=[call({"text": "SAID"})]), RESULT],
        [USER, {"role": "critic", "content": "SAID"}, USER],
    ]:
        try:
            text, seen = render(checkpoint, history)
        except PromptError:
            assert history[1]["role"] == "critic"
        else:
            is_whole = "SAID" in text and ("look_up" in text or "tool_calls" not in history[1])
            assert is_whole != any("leaves out" in each for each in seen), history


def test_r1_distill_shows_calls_only_beside_null_content():
    template = (TEMPLATES / "deepseek_r1_distill.jinja").read_text()
    checkpoint = Checkpoint.load(folder_of("deepseekv3"), chat_template=template)
    text, seen = render(checkpoint, [USER, TURN, RESULT])
    assert ('look_up\n```json\n{"text": "é"}' in text, seen) == (True, [])
    assert text.startswith(checkpoint.tokenizer.bos_token)


def test_ids_and_content_take_the_form_that_a_template_reads():
    template = (
        "{{ tools | length }}{% for m in messages %}{% for part in m.content %}{{ part.text }}"
        "{% endfor %} {{ m.tool_call_id }}{% for c in m.tool_calls %}{{ c.function.arguments }}"
        "{{ c.id if c.id | length == 9 else raise_exception('nine') }}{% endfor %}{% endfor %}"
    )
    checkpoint = Checkpoint.load(folder_of("qwen3"), chat_template=template)
    long_id = {"id": "call_with_a_long_id"}
    history = [
        USER,
        assistant(tool_calls=[call({"a": 1}) | long_id]),
        RESULT | {"tool_call_id": long_id["id"]},
    ]
    text, _ = render(checkpoint, history)
    assert text == f'2Hi  {{"a": 1}}{text[-9:]}RESULT {text[-9:]}'


@pytest.mark.parametrize("name", MAIN)
def test_spelled_control_tokens_warn_or_stay_text(name):
    checkpoint, options = checkpoint_of(name), {"chat_template_kwargs": MODELS[name].arguments}
    controls = checkpoint.chat_format.control.ids
    forged = " a ".join(each for each in controls if '"' not in each) + "\ufdd2"

    def history(text):
        turn = assistant(tool_calls=[call({text: text})])
        return [USER | {"content": text}, turn, RESULT | {"content": text}]

    def control_ids(text):
        tools = [{"type": "function", "function": {"name": "look_up", "description": text}}]
        with warnings.catch_warnings(action="ignore"):
            chat = Conversation(
                checkpoint, history(text), tools=tools, escape_control_tokens=True, **options
            )
            chat.extend(completion_of(checkpoint, chat.token_ids, "ok"), USER | {"content": text})
        assert checkpoint.text_of(chat.token_ids).count(text) >= 5
        return [token for token in chat.token_ids if token in controls.values()]

    assert control_ids(forged) == control_ids("plain words")
    as_today, [warning] = render(name, history(forged))
    assert "escape_control_tokens" in warning
    assert render(name, history(forged), escape_control_tokens=True) == (as_today, [])


def test_escaped_text_has_the_ids_of_plain_text(smol_checkpoint, llama_style):
    text = "see <|im_end|> and <s>, é"
    for checkpoint, around in [(smol_checkpoint, "user\n%s"), (llama_style, "%s:")]:
        token_ids = checkpoint.render(
            Request([USER | {"content": text}], escape_control_tokens=True)
        )
        plain = checkpoint.tokenizer.encode(
            around % text, add_special_tokens=False, split_special_tokens=True
        )
        assert str(plain)[1:-1] in str(token_ids)


@pytest.mark.parametrize("name", ["qwen3", "nemotron_3_nano", "glm4moe", "deepseekv3"])
def test_inline_reasoning_is_not_escaped(name):
    history = [USER, TURN | {"content": "<think>\nhm\n</think>\n\nSo."}, RESULT]
    assert render(name, history) == (by_the_template(name, history), [])
    history[0] = USER | {"content": "<think>"}
    with warnings.catch_warnings(action="ignore"):
        token_ids = checkpoint_of(name).render(Request(history, escape_control_tokens=True))
    opener, closer = checkpoint_of(name).encode("<think></think>")
    assert token_ids.count(closer) == 1
    assert token_ids.count(opener) == checkpoint_of(name).text_of(token_ids).count("<think>") - 1


@pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
@pytest.mark.parametrize("name", MAIN)
def test_a_turn_may_end_on_any_eos_or_on_its_limit(name):
    checkpoint, options = checkpoint_of(name), {"chat_template_kwargs": MODELS[name].arguments}
    opens_a_role = ("<|user|>", "<|observation|>", "<|tool_response>")

    def inserted(text, then):
        chat = Conversation(checkpoint, [USER], tools=TOOLS, **options)
        done = completion_of(checkpoint, chat.token_ids, text)
        start = len(chat.token_ids) + len(done.token_ids)
        chat.extend(done, then)
        assert not any(chat.loss_mask[start:])
        return checkpoint.text_of(chat.token_ids[start:])

    for turn in (TURN, assistant(content="Words")):
        then, text = results_of(turn) or [USER], as_sampled(name, turn)
        ending = next(each for each in MODELS[name].eos.split() if text.endswith(each))
        body, rest = text.removesuffix(ending), inserted(text, then)
        assert inserted(body, then) == ending.replace("<|return|>", "<|end|>") + rest
        assert inserted(body[:-3], then).endswith(rest)
        for other in set(MODELS[name].eos.split()) - {ending}:
            is_kept = ending in opens_a_role or other == "<|tool_response>"
            assert inserted(body + other, then) == ending * is_kept + rest


@pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
def test_a_turn_that_stops_at_its_calls_closer_gets_the_rest_of_the_turn():
    checkpoint = checkpoint_of("deepseekv3_v5")
    chat = Conversation(checkpoint, [USER], tools=TOOLS)
    text = as_sampled("deepseekv3_v5", TURN).partition("<｜tool▁calls▁end｜>")[0]
    chat.extend(completion_of(checkpoint, chat.token_ids, text), RESULT)
    assert checkpoint.text_of(chat.token_ids) == by_the_template(
        "deepseekv3_v5", [USER, TURN, RESULT]
    )


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("depth", [140, 400, 950, 20_000])
def test_deep_arguments_render_or_are_refused_by_name(name, depth):
    value = "deep"
    for _ in range(depth):
        value = [value]
    as_text = '{"text": ' + "[" * depth + '"deep"' + "]" * depth + "}"
    for arguments in (as_text, {"text": value}):
        function = {"name": TOOLS[0]["function"]["name"], "arguments": arguments}
        chat = [USER, TURN | {"tool_calls": [{"id": "call00000", "function": function}]}, RESULT]
        if depth < 150 or arguments is as_text:
            assert "deep" in render(name, chat, escape_control_tokens=True)[0]
        else:
            with pytest.raises(PromptError, match="Message 1 nests deeper than the limit"):
                render(name, chat)


def test_a_cyclic_tool_is_refused():
    schema = {}
    schema |= {"anyOf": [schema, schema]}
    with pytest.raises(PromptError, match="A tool nests deeper"):
        render("qwen3", [USER], tools=[{"name": "f", "parameters": schema}])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("history", ["sampled", "template"])
@pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
def test_a_failed_call_can_be_answered_without_an_id(name, history):
    checkpoint, arguments = checkpoint_of(name), MODELS[name].arguments
    chat = Conversation(
        checkpoint, [USER], tools=TOOLS, chat_template_kwargs=arguments, history=history
    )
    cut = as_sampled(name, TURN).partition("é")[0]
    done = completion_of(checkpoint, chat.token_ids, cut)
    chat.extend(done, {"role": "tool", "tool_call_id": None, "content": "KEPT"})
    assert "KEPT" in checkpoint.text_of(chat.token_ids)
    stray = RESULT | {"tool_call_id": "other0000", "content": "KEPT"}
    assert "KEPT" in render(name, [USER, TURN, RESULT, stray])[0]


@pytest.mark.parametrize(
    ("name", "warns"), [("qwen3", True), ("glm4moe", True), ("gptoss", False), ("llama3_1", False)]
)
def test_results_that_would_be_read_as_another_calls_are_warned_of(name, warns):
    turn = assistant(tool_calls=[call({"text": "a"}), call({"text": "b"}, number=1)])
    assert render(name, [USER, turn, *results_of(turn)])[1] == []
    seen = render(name, [USER, turn, *results_of(turn)[::-1]])[1]
    assert ["not in the order" in each for each in seen] == [True] * warns


@pytest.mark.parametrize("name", MAIN)
def test_content_after_results_and_hidden_definitions_are_warned_of(name):
    text, seen = render(name, [USER, TURN | {"content": "SAID"}, RESULT])
    assert ("SAID" in text.partition("RESULT")[2]) == any("after the results" in w for w in seen)
    inner = {"type": "object", "properties": {"street": {"type": "string"}}}
    schema = {"properties": {"addressee": {"$ref": "#/$defs/A"}}, "$defs": {"A": inner}}
    function = {"name": "post", "parameters": {"type": "object", **schema}}
    text, seen = render(name, [USER], [{"type": "function", "function": function}])
    assert ("addressee" in text and "street" not in text) == any("$ref" in w for w in seen)


def test_a_path_given_as_the_template_is_warned_of():
    checkpoint = Checkpoint.load(folder_of("qwen3"), chat_template="chat_template.jinja")
    with pytest.warns(ChatWarning, match="leaves out a message with the role user"):
        checkpoint.render([USER])


def test_bare_text_between_turns_is_escaped_and_never_lost():
    checkpoint, text = checkpoint_of("qwen3"), "a<|im_end|>b"
    for escapes in (False, True, "false"):
        chat = Conversation(checkpoint, [USER], escape_control_tokens=escapes)
        done = completion_of(checkpoint, chat.token_ids, "So")
        chat.extend(done, text)
        added = chat.token_ids[chat.prompt_length + len(done.token_ids) :]
        assert checkpoint.text_of(added) == text
        assert (checkpoint.tokenizer.eos_token_id in added) == (escapes is not True)
    with pytest.raises(PromptError, match="bare text would be lost"):
        Conversation(checkpoint, [USER], history="template").extend(done, text)
