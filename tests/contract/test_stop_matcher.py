import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop import PromptError, SamplingParams, SettingError, StopMatcher, StopState
from endstop.contract.vocabulary import Vocabulary
from tests.support.stop_reference import reference_ending

CASES = list(map(json.loads, Path(__file__).with_name("stops.jsonl").read_bytes().splitlines()))
BYTES = Vocabulary([bytes([byte]) for byte in range(256)], [], [])


def groupings(items):
    for cuts in itertools.product([False, True], repeat=len(items) - 1):
        edges = [0, *(i for i, cut in enumerate(cuts, 1) if cut), len(items)]
        yield [items[start:stop] for start, stop in itertools.pairwise(edges)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case_in_every_grouping(case):
    table = [b"<|eos|>", b"<|tool|>"]

    def token(spec):
        if isinstance(spec, str):
            data = spec.encode()
        else:
            data = bytes.fromhex(spec["hex"]) if "hex" in spec else spec["special"].encode()
        if data not in table:
            table.append(data)
        return table.index(data)

    emitted, expect = list(map(token, case["emitted"])), case["expect"]
    params = case["params"] | {
        "stop_token_ids": map(token, case["params"].get("stop_token_ids", []))
    }
    params = SamplingParams(**params)
    reason = token(expect["stop_token"]) if "stop_token" in expect else expect.get("stop_string")
    for steps in groupings(emitted):
        matcher = StopMatcher(Vocabulary(table, [0, 1], [0]), params)
        assert "".join(map(matcher.feed, steps)) == matcher.text == expect["text"]
        assert matcher.token_ids == emitted[: expect["tokens"]]
        assert (matcher.finish_reason, matcher.stop_reason) == (expect["finish_reason"], reason)

        saved, texts, endings = "{}", [], []
        for step in steps:
            anew = StopMatcher(
                Vocabulary(table, [0, 1], [0]), params, StopState.model_validate_json(saved)
            )
            texts.append(anew.feed(step))
            endings += [(anew.finish_reason, anew.stop_reason)] if anew.finish_reason else []
            saved = anew.state.model_dump_json()
        assert "".join(texts) == expect["text"]
        assert endings == [(expect["finish_reason"], reason)] * bool(expect["finish_reason"])


def test_a_state_from_other_stop_strings_is_refused():
    matcher = StopMatcher(BYTES, {"stop": "abcdef"})
    matcher.feed(b"abcd")
    for stop in ("x", "uvwxyz"):
        with pytest.raises(SettingError, match="other stop strings"):
            StopMatcher(BYTES, {"stop": stop}, matcher.state)
    with pytest.raises(SettingError, match="model_validate_json"):
        StopMatcher(BYTES, {"stop": "abcdef"}, matcher.state.model_dump_json())
    with pytest.raises(ValueError, match="state"):
        StopState.model_validate({"state": {}})


pieces = st.sampled_from([b"a", b"b", b"\n", b"\xc3", b"\xa9", b"\xe7\x95", b"\x8c", b"\xff"])


@settings(max_examples=1500)
@given(
    table=st.lists(st.lists(pieces, max_size=4).map(b"".join), min_size=8, max_size=8),
    steps=st.lists(st.lists(st.integers(0, 7), max_size=4), min_size=4, max_size=10),
    stop=st.lists(st.text("ab\né界", min_size=1, max_size=4), max_size=4),
    stop_token_ids=st.lists(st.integers(6, 7), max_size=1),
    min_tokens=st.integers(0, 6),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_agrees_with_brute_force(table, steps, stop, stop_token_ids, min_tokens, switches):
    vocabulary = Vocabulary(table, special_token_ids=[5, 7], eos_token_ids=[7])
    steps = [*steps, [0] * 7]
    emitted = [token for step in steps for token in step]
    params = SamplingParams(
        stop=stop,
        stop_token_ids=stop_token_ids,
        min_tokens=min_tokens,
        max_tokens=len(emitted) - 1,
        ignore_eos=switches[0],
        include_stop_str_in_output=switches[1],
        skip_special_tokens=switches[2],
    )
    matcher = StopMatcher(vocabulary, params)
    text = "".join(map(matcher.feed, steps))
    ending = len(matcher.token_ids), text, matcher.finish_reason, matcher.stop_reason
    assert ending == reference_ending(vocabulary, params, emitted)


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_holds_back_only_what_could_begin_a_stop(text, stops):
    matcher = StopMatcher(BYTES, SamplingParams(stop=stops, min_tokens=99))
    matcher.feed(text.encode())
    tails = [text[i:] for i in range(len(text) + 1)]
    held = next((t for t in tails if any(s.startswith(t) and s != t for s in stops)), "")
    assert matcher.text + held == text
    assert matcher.abort() == held
    assert (matcher.finish_reason, matcher.text) == ("abort", text)


def test_holds_back_an_unfinished_character():
    matcher = StopMatcher(BYTES)
    assert [matcher.feed([byte]) for byte in "a界".encode()] == ["a", "", "", "界"]


def test_takes_arrays_and_keeps_plain_ints():
    matcher = StopMatcher(BYTES)
    matcher.feed(np.array([104, 105]))
    assert json.dumps([matcher.text, matcher.token_ids]) == '["hi", [104, 105]]'


@pytest.mark.parametrize("token", [-1, 256])
def test_an_id_outside_the_vocabulary_is_an_error(token):
    with pytest.raises(PromptError, match=str(token)):
        StopMatcher(BYTES).feed([token])
