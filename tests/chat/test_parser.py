"""What a reply is read as, when the model does not write what a template would."""

import json
import pickle
import random

import pytest

from endstop import LLM, ChatWarning, Completion, Request
from endstop.chat.parser import Parser, ParserState
from endstop.chat.syntax import syntax_of
from tests.support.families import MAIN, TOOLS, USER, as_sampled, call, checkpoint_of
from tests.support.scripted import ScriptedBackend

CALL = '<tool_call>{"name": "look_up", "arguments": {}}</tool_call>'
XML = "<tool_call>\n<function=look_up>\n<parameter=%s>\n%s\n</parameter>\n</function>\n</tool_call>"
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
OK, SAME = ["ok"], None


def parse(name, text, prompt="", ends=True, tools=TOOLS, **settings):
    checkpoint = checkpoint_of(name)
    token_ids = checkpoint.encode(text) + [checkpoint.tokenizer.eos_token_id] * ends
    options = {"tools": tools, "prompt_token_ids": checkpoint.encode(prompt), "params": settings}
    return checkpoint.chat_format.parse(token_ids, **options)


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "statuses"),
    [
        ("qwen3", f"\n<think>\nhm\n</think>\n\nSo:\n{CALL}\n{CALL}\n", "hm", "So:", OK * 2),
        ("qwen3", "<think>never done <", "never done <", "", []),
        ("qwen3", " a <think>b</think> ", "", SAME, []),
        ("qwen3", f"<think>hm\n{CALL}", "hm", "", OK),
        ("qwen3", f"<think>say {CALL}?</think>no", f"say {CALL}?", "no", []),
        ("qwen3", "<think>the <tool_call> tag", "the <tool_call> tag", "", []),
        ("qwen3", "a\n<tool_call>no</tool_call> b", "", SAME, ["invalid_json"]),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>', "", SAME, ["missing_name"]),
        ("qwen3", CALL.replace("{}", "[1]"), "", SAME, ["malformed_structure"]),
        ("qwen3", CALL.replace("{}", '{"a": NaN}'), "", SAME, ["invalid_json"]),
        ("qwen3", CALL.replace("look_up", "other"), "", "", ["unknown_tool"]),
        ("qwen3", '<tool_call>{"name": "look_up", "arg', "", SAME, ["unclosed_block"]),
        (
            "qwen3",
            f'<tool_call>{{"a</tool_call>{CALL}',
            "",
            '<tool_call>{"a</tool_call>',
            ["invalid_json", "ok"],
        ),
        ("qwen3", f"<tool_call>{CALL}", "", "<tool_call>", ["unclosed_block", "ok"]),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\nx</function></tool_call>",
            "",
            SAME,
            ["malformed_structure"],
        ),
        (
            "glm4_7",
            "<tool_call>look_up<arg_key>a</arg_key><arg_value>1</arg_value>",
            "",
            SAME,
            ["unclosed_block"],
        ),
        ("llama3_1", '{"name": "Bob", "age": 3} is he', "", SAME, []),
        ("llama3_1", 'As {"name": "look_up", "parameters": {}}', "", SAME, []),
        ("llama3_1", '{"name": "look_up", "parameters": {1}}', "", SAME, ["invalid_json"]),
        (
            "llama3_1",
            "<|python_tag|>" + "; ".join(['{"name": "look_up", "parameters": {}}'] * 2),
            "",
            "",
            OK * 2,
        ),
        ("llama3_1", "<|python_tag|>print(1)", "", SAME, []),
        ("mistral_large_4", "[TOOL_CALLS]look_up[ARGS]{}Done", "", "Done", OK),
        ("mistral_large_4", "[TOOL_CALLS]look_up{}", "", SAME, ["malformed_structure"]),
        (
            "deepseekv3_v5",
            "a<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            "",
            SAME,
            ["malformed_structure"],
        ),
        ("gemma4_v10", "<|tool_call>call:look_up{a:b}<tool_call|>", "", SAME, ["invalid_json"]),
        (
            "gptoss",
            f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}<|channel|>final<|message|>c",
            "a\nb",
            "c",
            [],
        ),
        (
            "gptoss",
            f"<|channel|>commentary<|message|>So.{NEXT}"
            "<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{}",
            "",
            "So.",
            OK,
        ),
        (
            "gptoss",
            "<|channel|>analysis to=python code<|message|>print(1)",
            "",
            SAME,
            ["unclosed_block"],
        ),
        ("gptoss", "today, with no header", "", SAME, []),
    ],
)
def test_odd_replies(name, text, reasoning, content, statuses):
    message = parse(name, text)
    assert (message.reasoning, message.content) == (reasoning, text if content is SAME else content)
    assert [each.status for each in message.attempts] == statuses
    assert all(each.raw in text for each in message.attempts)
    assert all(each.raw in message.content for each in message.failed_calls)


@pytest.mark.parametrize("name", MAIN)
def test_however_garbled_text_is_cut_it_reads_the_same_and_no_word_is_lost(name):
    family, rng = checkpoint_of(name).chat_format.family, random.Random(0)
    turn = {"role": "assistant", "content": "", "tool_calls": [call({"text": "x"})]}
    own = as_sampled(name, turn)
    markers = [each for each in family.texts if each and "$" not in each]
    pieces = [*markers, *markers, own, own[: len(own) // 2], own[-30:], *'{}[]"\\ \n<;']

    def read(chunks, stop):
        parser = Parser(syntax_of(family, frozenset()), ParserState(), None)
        for chunk in chunks:
            parser.feed(chunk)
        parser.finish(stop)
        return parser.take()

    for _ in range(400):
        parts = [rng.choice([rng.choice(pieces), "W"]) for _ in range(rng.randint(1, 9))]
        text, stop = "".join(parts), rng.choice(["", None])
        whole = read([text], stop)
        assert read(parts, stop) == read(text, stop) == whole, text
        kept = whole.reasoning + whole.content + "".join(c.raw for c in whole.tool_calls)
        assert kept.count("W") == text.count("W") or family.calls.header_end, text


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("text", each, each) for each in ("75001", "true", "[1]", " a\n", "a</parameter>b")),
        *(("flag", "False", False), ("count", " 7", 7), ("count", "seven", "seven")),
        *(("note", "None", None), ("note", "7", "7"), ("items", "[1, 'a', None]", [1, "a", None])),
        *(("options", '{"a": 1}', {"a": 1}), ("unlisted", "7", 7), ("ratio", "1e999", "1e999")),
    ],
)
def test_a_bare_argument_has_its_schemas_type(key, text, value):
    [found] = parse("qwen3_coder", XML % (key, text)).tool_calls
    assert json.dumps(found.arguments) == json.dumps({key: value})


def test_types_that_are_guessed_warn():
    with pytest.warns(ChatWarning, match="guessed"):
        parse("qwen3_coder", XML % ("text", "75001"), tools=None)


def test_a_marker_that_has_an_id_is_text_when_spelled_out():
    chat_format = checkpoint_of("qwen3").chat_format
    message = chat_format.parse(list(CALL.encode()), tools=TOOLS)
    assert (message.content, message.attempts) == (CALL, [])


def test_stops_cut_the_message():
    assert parse("qwen3", "<think>a</think>b END c", stop=" EN").content == "b"
    glm = "<tool_call>look_up<arg_key>count</arg_key><arg_value>1</arg_value></tool_call>more"
    for name, text in [("qwen3", CALL + "more"), ("glm4_7", glm)]:
        message = parse(name, text, stop="</tool_call>")
        assert (message.content, [each.status for each in message.attempts]) == ("", OK)


def test_a_prompt_may_end_anywhere_in_the_reasoning():
    for prompt, text in [("<think>\n", "hm</think>a"), ("<think>h", "hm</think>a")]:
        message = parse("qwen3", text, prompt)
        assert (message.reasoning, message.content) == ("hm", "a")
    checkpoint = checkpoint_of("qwen3", has_ids=False)
    prompt, rest = map(checkpoint.encode, ["<think>hm</thi", "nk>a"])
    assert checkpoint.chat_format.parse(rest, prompt_token_ids=prompt).content == "a"


def test_python_streams_each_call_once_it_is_whole_and_stores_the_message():
    checkpoint, text = checkpoint_of("qwen3"), f"<think>hm</think>So{CALL}{CALL}<|im_end|>"
    backend = ScriptedBackend(checkpoint.encode(text))
    backend.context_length = 4096
    with LLM(checkpoint, backend) as llm:
        deltas = list(llm.stream(Request([USER], tools=TOOLS)))
        [without_tools] = llm.generate([USER])
    done, closer = deltas[-1].completion, checkpoint.encode("</tool_call>")
    assert [d.token_ids for d in deltas if d.message.attempts] == [closer, closer]
    assert [each for d in deltas for each in d.message.attempts] == done.message.tool_calls
    assert len({each.id for each in done.message.tool_calls}) == 2
    assert pickle.loads(pickle.dumps(done)).message == done.message
    assert checkpoint.chat_format.parse(Completion(**done.to_dict()), tools=TOOLS) == done.message
    assert without_tools.message.content == f"So{CALL}{CALL}"


def test_a_pickled_completion_resumes_with_its_tools():
    checkpoint = checkpoint_of("qwen3_coder")
    backend = ScriptedBackend(checkpoint.encode(XML % ("text", "1") + "<|im_end|>"))
    backend.context_length = 4096
    with LLM(checkpoint, backend) as llm:
        [whole] = llm.generate(Request([USER], tools=TOOLS))
        cut = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(whole))))
        cut.token_ids, cut.finish_reason, cut.stop_reason = whole.token_ids[:3], "abort", None
        resumed = llm.resume(cut)
    assert resumed.message.tool_calls[0].arguments == {"text": "1"}
