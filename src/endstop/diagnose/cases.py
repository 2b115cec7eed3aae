"""The contract suite: what every backend must give on the probe."""

from endstop.diagnose.case import (
    CLOSER,
    CLOSERS_PLACE,
    EOS,
    OPENER,
    OTHER_EOS,
    REPETITION,
    SPECIAL,
    Case,
    NextBest,
)

# fmt: off
_COUNT = ["one", " two", " three", " four", " five"]
_ANSWER = ["9", "</", "answer", ">\n", "next"]
_WORLD = [b"\xe7", b"\x95", b"\x8c"]  # 界
_SHOW_STOP = {"include_stop_str_in_output": True}
_SHOW_SPECIAL = {"skip_special_tokens": False}
_UNUSED_IDS = [bytes([byte]) for byte in range(100, 250) if byte != ord("~")]
_FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
_STOP_ANSWER = {"stop": ["END"], "stop_scope": "answer", "max_tokens": 30}
_DIGITS_ANSWER = {"regex": "[0-9]+", "constraint_scope": "answer", "max_tokens": 30}
_THRICE = {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}}
_PATTERN = {"type": "string", "pattern": "^a[b]$"}


def _group(group: str, *rows: tuple) -> list[Case]:  # type: ignore[type-arg]
    return [Case(group, *row) for row in rows]


CASES = [
    *_group(
        "stop strings",
        ("a stop spans three tokens", _ANSWER, {"stop": ["</answer>"]}, 4, "9", "</answer>"),
        ("the same stop in other tokens", ["9<", "/ans", "wer", ">", "next"],
         {"stop": ["</answer>"]}, 4, "9", "</answer>"),
        ("the stop is shown, its overshoot not", _ANSWER,
         {"stop": ["</answer>"], **_SHOW_STOP}, 4, "9</answer>", "</answer>"),
        ("text shares the stop's token", ["why", "?\n", "next"], {"stop": ["\n"]}, 2, "why?", "\n"),
        ("the stop is the first token", ["\n", "a"], {"stop": ["\n"]}, 1, "", "\n"),
        ("the earliest end beats list order", ["planet"], {"stop": ["net", "la"]}, 1, "p", "la"),
        ("the earliest end beats the earliest start", ["planet"],
         {"stop": ["planet", "an"]}, 1, "pl", "an"),
        ("equal ends go to the longer stop", ["a", ".", "\n", "b"],
         {"stop": ["\n", ".\n"]}, 3, "a", ".\n"),
        ("a false start overlaps the match", ["ab", "ab", "ab", "c"],
         {"stop": ["ababc"]}, 4, "ab", "ababc"),
        ("a stop is not a pattern", ["ab", ".", "*", "b"], {"stop": [".*"]}, 3, "ab", ".*"),
        ("a stop cannot begin in the prompt", ["a", "b", EOS], {"stop": ["-a"]}, 3, "ab", EOS),
        ("a special token's text is a stop", ["hi", SPECIAL, "a", EOS],
         {"stop": ["{special}"]}, 2, "hi", "{special}"),
        ("a hidden special token breaks a match", ["ST", SPECIAL, "OP", EOS],
         {"stop": ["STOP"]}, 4, "STOP", EOS),
        ("a stop on the last allowed token", ["a", "END", "b"],
         {"stop": ["END"], "max_tokens": 2}, 2, "a", "END"),
        ("the limit comes before a stop", ["a", "b", "END"],
         {"stop": ["END"], "max_tokens": 2}, 2, "ab"),
        ("ignore_eos keeps stop strings", ["a", EOS, "b", "END", "c"],
         {"stop": ["END"], "ignore_eos": True}, 4, "ab", "END"),
        ("five stop strings", _COUNT, {"stop": [*"qxyz", "three"]}, 3, "one two ", "three"),
        ("forty stop strings", _COUNT,
         {"stop": [*(f"<{n}>" for n in range(39)), "three"]}, 3, "one two ", "three"),
        ("a stop after a long run", [*"abcdefghijklmnopqrstuvw", "END", "x"],
         {"stop": ["wEN"], "max_tokens": 30}, 24, "abcdefghijklmnopqrstuv", "wEN"),
    ),
    *_group(
        "stop ids",
        ("the tokenizer's EOS", ["a", EOS, "b"], {}, 2, "a", EOS),
        ("an EOS from another file", ["a", OTHER_EOS, "b"], {}, 2, "a", OTHER_EOS),
        ("EOS on the last allowed token", ["a", EOS], {"max_tokens": 2}, 2, "a", EOS),
        ("an ordinary token", ["a", ";", "b"], {"stop_token_ids": [";"]}, 2, "a", b";"),
        ("a special token", ["a", SPECIAL, "b"], {"stop_token_ids": [SPECIAL]}, 2, "a", SPECIAL),
        ("a stop id on the last allowed token", ["a", ";"],
         {"stop_token_ids": [";"], "max_tokens": 2}, 2, "a", b";"),
        ("a stop id is shown on request", ["a", ";", "b"],
         {"stop_token_ids": [";"], **_SHOW_STOP}, 2, "a;", b";"),
        ("a stop id beats a string in its token", ["a", "b", ";"],
         {"stop": ["b;"], "stop_token_ids": [";"]}, 3, "ab", b";"),
        ("stop ids add to EOS", ["a", EOS, ";"], {"stop_token_ids": [";"]}, 2, "a", EOS),
        ("ignore_eos runs past EOS", ["a", EOS, "b", "c"],
         {"ignore_eos": True, "max_tokens": 4}, 4, "abc"),
        ("ignore_eos keeps stop ids", ["a", EOS, "b", ";", "c"],
         {"stop_token_ids": [";"], "ignore_eos": True}, 4, "ab", b";"),
        ("150 stop ids", ["a", "hi", "b"], {"stop_token_ids": [*_UNUSED_IDS, "hi"]}, 2, "a", b"hi"),
        ("special tokens are shown on request", ["a", SPECIAL, "b", EOS],
         _SHOW_SPECIAL, 4, "a{special}b", EOS),
        ("EOS is shown on request", ["a", EOS], _SHOW_SPECIAL | _SHOW_STOP, 2, "a{eos}", EOS),
    ),
    *_group(
        "min_tokens",
        ("a stop string inside it is ignored", ["a", "\n", "b", "c", "\n", "d"],
         {"stop": ["\n"], "min_tokens": 3}, 5, "a\nbc", "\n"),
        ("a stop string in its last token is ignored", ["a", "\n", "b", EOS],
         {"stop": ["\n"], "min_tokens": 2}, 4, "a\nb", EOS),
        ("a stop string may begin inside it", ["a", "EN", "D", "b", EOS],
         {"stop": ["END"], "min_tokens": 2}, 3, "a", "END"),
        ("EOS is banned inside it", ["a", EOS, EOS], {"min_tokens": 2},
         ["a", NextBest(EOS), EOS], None, EOS),
        ("every EOS is banned inside it", [OTHER_EOS, EOS, "a", EOS], {"min_tokens": 3},
         [NextBest(OTHER_EOS), NextBest(EOS), "a", EOS], None, EOS),
        ("it bans a stop id too", ["a", ";", ";"], {"stop_token_ids": [";"], "min_tokens": 2},
         ["a", NextBest(";"), ";"], None, b";"),
        ("EOS is not banned under ignore_eos", [EOS, ";", ";"],
         {"stop_token_ids": [";"], "min_tokens": 2, "ignore_eos": True},
         [EOS, NextBest(";"), ";"], None, b";"),
        ("min_tokens equal to max_tokens", ["a", EOS], {"min_tokens": 2, "max_tokens": 2},
         ["a", NextBest(EOS)], None),
    ),
    *_group(
        "streaming",
        ("a false start is sent", ["</", "a", "b", EOS], {"stop": ["</answer>"]}, 4, "</ab", EOS),
        ("held text is released at EOS", ["one", " two", EOS],
         {"stop": ["two three"]}, 3, "one two", EOS),
        ("held text is released at the limit", _COUNT,
         {"stop": ["two three"], "max_tokens": 2}, 2, "one two"),
    ),
    *_group(
        "split UTF-8",
        ("a character in three tokens", ["a", *_WORLD, "b", EOS], {}, 6, "a界b", EOS),
        ("a stop made of split bytes", ["a", *_WORLD, "b"], {"stop": ["界"]}, 4, "a", "界"),
        ("a character that only begins like the stop", ["a", *_WORLD[:2], b"\x8d", "b", EOS],
         {"stop": ["界"]}, 6, "a畍b", EOS),
        ("the limit cuts a character", ["a", *_WORLD], {"max_tokens": 3}, 3, "a\ufffd"),
        ("invalid bytes", ["a", b"\xe7", b"\xff", "x", EOS], {}, 5, "a\ufffd\ufffdx", EOS),
    ),
    *_group(
        "grammar endings",
        ("a grammar ends on the tokenizer's EOS", ["1", "2", EOS, "3"], {"regex": "[0-9]+"},
         3, "12", EOS),
        ("a grammar ends on an EOS from another file", ["1", OTHER_EOS, "3"], {"regex": "[0-9]+"},
         2, "1", OTHER_EOS),
        ("a grammar ends on a stop id", ["1", "2", ";", "3"],
         {"regex": "[0-9]+", "stop_token_ids": [";"]}, 3, "12", b";"),
        ("EOS is banned until a grammar is satisfied", ["a", EOS, EOS], {"regex": "ab"},
         ["a", "b", EOS], "ab", EOS),
        ("a spent grammar ends inside min_tokens", ["no", EOS, "a"],
         {"choice": ["yes", "no"], "min_tokens": 5}, 2, "no", EOS),
        ("min_tokens holds under a grammar", ["\a", EOS, EOS, EOS],
         {"regex": "\a+", "min_tokens": 3}, [*"\a\a\a", EOS], "\a\a\a", EOS),
        ("a spent grammar ends under ignore_eos", ["yes", EOS, "a"],
         {"choice": ["yes", "no"], "ignore_eos": True}, 2, "yes", EOS),
        ("a stop string cuts a grammar", ["a", "b", "c"], {"regex": "abc", "stop": ["b"]},
         2, "a", "b"),
        ("a satisfied grammar at the limit", ["a", "b", EOS], {"regex": "ab", "max_tokens": 2},
         2, "ab"),
        ("a JSON schema", [*'{"a": ', "true", "}", EOS], {"json_schema": _FLAG},
         9, '{"a": true}', EOS),
        ("a schema with a pattern", [*'"ac"', EOS], {"json_schema": _PATTERN}, 0, '"ab"', EOS),
        ("an EBNF grammar", ["(", "b", ")", EOS], {"grammar": 'root ::= "(" [a] ")"'},
         0, "(a)", EOS),
        ("a special token is not text", [SPECIAL, EOS], {"regex": "[^\a]+"},
         [NextBest(SPECIAL), EOS], None, EOS),
        ("a grammar may name a special token", ["a", "b", EOS],
         {"grammar": 'root ::= "a" Token({special_id})'}, ["a", SPECIAL, EOS], "a", EOS),
    ),
    *_group(
        "reasoning",
        ("a stop inside the reasoning is ignored", [OPENER, "END", CLOSER, "a", "END", "b"],
         _STOP_ANSWER, 5, None, "END"),
        ("a prompt may open the reasoning", ["END", CLOSER, "a", "END", "b"],
         _STOP_ANSWER, 4, None, "END", [OPENER]),
        ("with no reasoning, all is answer", ["a", "END", "b"], _STOP_ANSWER, 2, "a", "END"),
        ("a grammar starts after the reasoning", [OPENER, "a", CLOSER, "\n", "1", EOS],
         _DIGITS_ANSWER, 6, None, EOS),
        ("a grammar holds after the reasoning", ["a", CLOSER, "c", EOS],
         _DIGITS_ANSWER | {"regex": "b"}, ["a", CLOSER, "b", EOS], None, EOS, [OPENER]),
        ("a thinking budget inserts the closer", [OPENER, "a", "b", CLOSERS_PLACE, "c", EOS],
         {"thinking_budget": 2, "max_tokens": 30}, [OPENER, "a", "b", CLOSER, "c", EOS], None, EOS),
        ("a thinking budget waits for a whole character", [*_WORLD, CLOSERS_PLACE, "c", EOS],
         {"thinking_budget": 1, "max_tokens": 30}, [*_WORLD, CLOSER, "c", EOS], None, EOS,
         [OPENER]),
    ),
    *_group(
        "repetition",
        ("three copies of a pattern", [*"cbababad"], _THRICE, 7, "cbababa", REPETITION),
        ("the limit comes before repetition", [*"aaab"], _THRICE | {"max_tokens": 3}, 3, "aaa"),
    ),
    *_group(
        "greedy",
        *(
            (name, ["~"] * 10, {"max_tokens": 10, **settings}, ["A"] * 10, "A" * 10)
            for name, settings in {
                "temperature 0": {},
                "top_k 1": {"temperature": 1.5, "top_k": 1},
                "greedy ignores filters": {"top_k": 3, "top_p": 0.9},
                "a tiny top_p": {"temperature": 1, "top_p": 1e-6},
            }.items()
        ),
    ),
    *_group(
        "top_k spellings",
        *(
            (f"top_k {top_k}", ["hi", EOS], {"temperature": 1, "top_k": top_k}, 2, "hi", EOS)
            for top_k in (-1, 0, None, 10_000_000)
        ),
    ),
    *_group(
        "bans and penalties",
        ("logit_bias", ["~", EOS], {"logit_bias": {"C": 2.0}}, ["C", EOS], "C", EOS),
        ("a bad word of one token", ["~", EOS], {"bad_words": ["A"]}, ["B", EOS], "B", EOS),
        ("a bad word of two tokens", ["~", "^", "~", EOS], {"bad_words": ["^A"]},
         ["A", "^", "B", EOS], "A^B", EOS),
        ("presence_penalty counts the output", ["~", "~", "~", "~", EOS, "A"],
         {"presence_penalty": 1.0}, [*"ABCA", EOS], "ABCA", EOS),
        ("frequency_penalty counts the output", ["~", "~", "~", "~", "~", EOS, "A"],
         {"frequency_penalty": 0.3}, [*"AABAC", EOS], "AABAC", EOS),
        ("repetition_penalty counts the prompt", ["~", "A"],
         {"repetition_penalty": 1.9, "max_tokens": 1}, ["B"], "B"),
    ),
]
# fmt: on

_BY_NAME = {case.name: case for case in CASES}
# The case whose ids are derendered, and whether that is streamed.
DERENDERED = {
    "derender cuts a stop string": (_BY_NAME["a stop spans three tokens"], False),
    "derender drops a stop id": (_BY_NAME["an ordinary token"], False),
    "derender honours min_tokens": (_BY_NAME["a stop string inside it is ignored"], False),
    "a streamed derender cuts a stop string": (_BY_NAME["a stop spans three tokens"], True),
}
