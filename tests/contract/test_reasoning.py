"""The four settings about reasoning and repetition, against brute force and on the engine."""

import pickle
import random
import re
from dataclasses import replace

import pytest

from endstop import (
    LLM,
    ChatWarning,
    Completion,
    Conversation,
    GenerationError,
    Request,
    SamplingParams,
    SettingError,
    StopMatcher,
    StopState,
)
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.answer import AnswerGrammar
from endstop.grammar.compiled import Compiler
from endstop.grammar.leads import Lead
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.families import USER, checkpoint_of
from tests.support.scripted import ScriptedBackend
from tests.support.stop_reference import answer_start, reference_ending

PIECES = [b"<think>", b"</think>", b"<", b"</", b"think", b">", b">a", b">\n", b"\n", b"a", b"b"]
PIECES += [b"k>ab", b"\xe7", b"\x95\x8c", b"<|x|>", b"<|eos|>"]
VOCABULARY = Vocabulary(PIECES, [14, 15], [15])
OPEN = [9, 2, 4, 7]  # a prompt that ends in open reasoning


def test_the_matcher_agrees_with_brute_force():
    rng, reasons = random.Random(0), set()
    for _ in range(6000):
        emitted = rng.choice([[], [0], [8, 2, 4], [2, 4]]) + rng.choices(range(15), k=12)
        emitted[rng.randrange(len(emitted))] = rng.choice([1, 1, 15])
        longest = rng.randint(0, 3)
        params = SamplingParams(
            stop=rng.sample(["a", "ab", "\n", ">a", "think", "<", "界", "k>\n"], rng.randint(0, 2)),
            stop_scope=rng.choice(["answer", "answer", "output"]),
            min_tokens=rng.choice([0, 0, 2]),
            max_tokens=rng.randint(2, len(emitted)),
            include_stop_str_in_output=rng.random() < 0.3,
            repetition_detection={
                "max_pattern_size": longest,
                "min_pattern_size": rng.randint(0, longest),
                "min_count": 2,
            },
        )
        is_open = rng.random() < 0.4
        expected = reference_ending(VOCABULARY, params, emitted, is_open)
        prompt = OPEN if is_open else rng.choice([[9], [0, 9, 1], [0, 14, 9]])
        state, text, count, done = None, "", 0, 0
        while not (state and state.ended):  # a new matcher for each chunk, as in derender
            matcher = StopMatcher(VOCABULARY, params, state, prompt_token_ids=prompt)
            text += matcher.feed(emitted[done : (done := done + rng.randint(1, 4))])
            count += len(matcher.token_ids)
            state = StopState.model_validate_json(matcher.state.model_dump_json())
        assert (count, text, matcher.finish_reason, matcher.stop_reason) == expected, (
            params,
            emitted,
        )
        reasons.add(expected[2])
    assert reasons == {"stop", "length", "repetition"}


@pytest.mark.parametrize("is_open", [False, True])
def test_an_answers_grammar_agrees_with_brute_force(is_open):
    compiler, rng, verdicts = Compiler(VOCABULARY), random.Random(1), []
    params = SamplingParams(regex="ab*", constraint_scope="answer")
    reasoning = VOCABULARY.markers.of_prompt(OPEN if is_open else [9], params)
    opening = compiler.compile("regex", "ab*", Lead(opener=reasoning.reader.opener))
    after = compiler.compile("regex", "ab*", Lead(padded=True))
    grammar = AnswerGrammar(reasoning, after, None if is_open else opening)
    whole = compiler.compile("grammar", grammar.ebnf)  # what a user's backend would send
    for _ in range(3000):
        emitted = rng.choice([[], [0], [2, 4, 5]]) + rng.choices(
            [2, 3, 4, 8, 9], k=rng.randint(0, 2)
        )
        emitted += rng.choice([[], [1], [3, 4, 6], [3, 4, 7]]) + rng.choices(
            [8, 9, 10], k=rng.randint(0, 3)
        )
        stream, start = VOCABULARY.bytes_of(emitted), answer_start(VOCABULARY, emitted, is_open)
        pattern = b"\n*ab*" if start else b"ab*"
        expected = start is not None and bool(re.fullmatch(pattern, stream[start:]))
        expected &= is_open or not stream.startswith(b"\n")
        assert grammar.is_satisfied_by(emitted, 0) == whole.is_satisfied_by(emitted, 0) == expected
        verdicts.append(expected)
        matcher = grammar.matcher()
        for token in emitted:  # the mask says what accept_token does
            is_allowed = bool(matcher.mask()[token // 8] >> token % 8 & 1)
            assert matcher.accept_token(token) == is_allowed
            if not is_allowed:
                break
    assert 100 < sum(verdicts) < 2900


def said(checkpoint, text, prompt="Q:", step=3, **settings):
    with LLM(checkpoint, ScriptedBackend(checkpoint.encode(text), step)) as llm:
        return llm.generate(prompt, **settings)[0]


@pytest.mark.parametrize(
    ("prompt", "script", "budget", "text", "inserted"),
    [
        ("Q:", "<think>abcd______ef", 2, "<think>ab</think>ef", range(9, 17)),
        ("Q: <think>x", "________ef", 0, "</think>ef", range(8)),
        ("Q:<think>", "界________ef", 1, "界</think>ef", range(3, 11)),
        ("Q:", "<think>a</think>bcdefghijkl", 9, "<think>a</think>bcdefghijkl", ()),
        ("Q:", "a<think>bcdef", 1, "a<think>bcdef", ()),
        ("Q:<think></think>", "abcdef", 1, "abcdef", ()),
    ],
)
def test_a_budget_inserts_the_closer(byte_checkpoint, prompt, script, budget, text, inserted):
    done = said(byte_checkpoint, f"{script}<|eos|>", prompt, thinking_budget=budget, logprobs=0)
    assert (done.text, done.inserted) == (text, list(inserted))
    assert done.logprobs == [
        0.0 if n in inserted else -(n + 1.0) for n in range(len(done.token_ids))
    ]
    assert done.loss_mask == [int(logprob != 0) for logprob in done.logprobs]
    chat = Conversation(byte_checkpoint, prompt)
    chat.extend(pickle.loads(pickle.dumps(done)))
    assert chat.loss_mask[chat.prompt_length :] == done.loss_mask


def test_inserted_ids_count_towards_the_limit(byte_checkpoint):
    done = said(byte_checkpoint, "abcdefgh", "<think>", thinking_token_budget=2, max_tokens=5)
    assert (done.text, done.finish_reason, done.inserted) == ("ab</t", "length", [2, 3, 4])


@pytest.mark.parametrize("name", ["qwen3", "mistral_medium_3_5", "gemma4_v10", "gptoss"])
def test_a_marker_with_an_id_is_inserted_and_matched_as_that_id(name):
    checkpoint = checkpoint_of(name)
    form, prompt = checkpoint.markers.reasoning, [97]
    [closer], opener = checkpoint.encode(form.closer), checkpoint.encode(form.opener)
    spelled = list(form.closer.encode())
    with LLM(checkpoint, ScriptedBackend([*opener, *spelled, *b"!abc!d"])) as llm:
        settings = {"stop": "!", "stop_scope": "answer", "max_thinking_tokens": len(spelled) + 2}
        [done] = llm.generate(prompt, **settings)
    assert done.token_ids == [*opener, *spelled, *b"!a", closer, *b"c!"]
    assert (done.message.reasoning, done.message.content) == (f"{form.closer}!a", "c")


def test_a_user_who_names_the_opener_opens_nothing():
    for checkpoint in (checkpoint_of("deepseekv3_v4"), checkpoint_of("deepseekv3_v4", False)):
        prompt = checkpoint.render([USER | {"content": "Reason in <think> tags."}])
        assert not checkpoint.markers.ends_in_reasoning(prompt)
        assert checkpoint.markers.ends_in_reasoning(prompt + checkpoint.encode("<think>So"))


SETTINGS = [
    {"thinking_budget": 3, "regex": "[0-9]{3}", "constraint_scope": "answer"},
    {"thinking_budget": 5, "stop": [*"aeiou"], "stop_scope": "answer", "presence_penalty": 0.5},
    {
        "thinking_budget": 0,
        "prompt_logprobs": 0,
        "repetition_detection": {"max_pattern_size": 3, "min_count": 2},
    },
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_drafts_streaming_and_resuming_change_nothing(tiny, settings):
    request = Request("abab<think>", seed=3, max_tokens=40, logprobs=1, **settings)
    [whole] = tiny.generate(request)
    assert tiny.checkpoint.text_of(whole.token_ids[n] for n in whole.inserted) == "</think>"
    assert whole.grammar_complete is (True if "regex" in settings else None)
    assert bool(whole.prompt_logprobs) == ("prompt_logprobs" in settings)
    deltas = list(tiny.stream(request))
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert [place for delta in deltas for place in delta.inserted] == whole.inserted
    with LLM(tiny.checkpoint, draft="lookup") as drafting:
        assert drafting.generate(request)[0].token_ids == whole.token_ids
    for count in {*range(len(whole.token_ids))} - {*whole.inserted[1:]}:
        columns = {k: getattr(whole, k)[:count] for k in ("token_ids", "logprobs", "top_logprobs")}
        extra = {"inserted": [place for place in whole.inserted if place < count]}
        aborted = replace(whole, finish_reason="abort", extra=extra, params=whole.params, **columns)
        resumed = tiny.resume(Completion(**aborted.to_dict(), params=whole.params))
        assert (resumed.token_ids, resumed.inserted) == (whole.token_ids, whole.inserted)
        assert (resumed.text, resumed.finish_reason) == (whole.text, whole.finish_reason)


def test_an_outside_engine_is_given_the_grammar_once_the_reasoning_closes(probe_checkpoint):
    settings = {"regex": "a+", "constraint_scope": "answer", "top_p": 0.9, "thinking_budget": 2}
    with serving(FakeVllm()) as fake, LLM(probe_checkpoint, "vllm", fake.url, strict=True) as llm:
        prompt = [*b"a" * 32, *probe_checkpoint.encode("<think>")]
        [done] = llm.generate(prompt, max_tokens=12, seed=1, **settings)
    *_, reasoning, answer = fake.requests
    assert done.text.startswith("aa</think>a")
    assert (done.approximate, done.seed is None) == ([], False)
    assert "structured_outputs" not in reasoning["sampling_params"]
    assert answer["token_ids"] == prompt + done.token_ids[: done.inserted[-1] + 1]
    assert "grammar" in answer["sampling_params"]["structured_outputs"]


def test_a_constraint_inside_open_reasoning_warns_and_cannot_be_closed(tiny):
    with (
        pytest.warns(ChatWarning, match="constraint_scope"),
        pytest.raises(GenerationError, match="close"),
    ):
        tiny.generate("<think>", regex="[0-9]{9}", thinking_budget=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop_scope": "reasoning"}, "'output' or 'answer'"),
        ({"thinking_budget": -2}, "thinking_budget"),
        ({"repetition_detection": {"max_pattern_size": 3}}, "min_count"),
        ({"repetition_detection": {"min_count": 3}}, "max_pattern_size"),
        ({"repetition_detection": {"max_size": 3}}, "keys"),
        ({"repetition_detection": {"max_pattern_size": 10**6, "min_count": 2}}, "limit"),
        ({"beam_width": 2, "thinking_budget": 4}, "Beam search"),
    ],
)
def test_bad_settings_are_named(tiny, settings, message):
    with pytest.raises((SettingError, GenerationError), match=message):
        tiny.generate("a", **settings)
