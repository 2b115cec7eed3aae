import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.server.parsing import Parser

CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


def parse(parts, **options):
    parser = Parser(**{"reasoning": True, "tools": True} | options)
    parsed = [parser.feed(part, False) for part in parts] + [parser.feed("", True)]
    reasoning, content, calls = (
        [x for each in field for x in each] for field in zip(*parsed, strict=True)
    )
    return "".join(reasoning), "".join(content), len(calls)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (f"\n<think>\nhm\n</think>\n\nSo:\n{CALL}\n{CALL}\n", {}, ("hm", "So:", 2)),
        ("<think>never done <", {}, ("never done <", "", 0)),
        ("hm</think>a", {"mode": "reasoning"}, ("hm", "a", 0)),
        (" a <think>b</think> ", {}, ("", " a <think>b</think> ", 0)),
        ("a\n<tool_call>no</tool_call> b", {}, ("", "a\n<tool_call>no</tool_call> b", 0)),
        (
            f"<think>a</think>{CALL}",
            {"reasoning": False, "tools": False},
            ("", f"<think>a</think>{CALL}", 0),
        ),
        (CALL * 2, {"most_calls": 1}, ("", CALL, 1)),
    ],
)
def test_whole_and_by_character(text, options, expected):
    assert parse([text], **options) == parse(text, **options) == expected


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, *'a <"\n'])
    )
)
def test_how_the_text_is_cut_changes_nothing(parts):
    assert parse(parts) == parse(["".join(parts)]) == parse("".join(parts))


def test_a_long_text_of_many_calls():
    call = '<tool_call>{"name": "a", "arguments": {"b": "</tool_call>"}}</tool_call>\n'
    parsed = Parser(reasoning=True, tools=True).feed(call * 3000 + "end", is_last=True)
    assert parsed.calls == [("a", '{"b": "</tool_call>"}')] * 3000
    assert "".join(parsed.content) == "end"
