"""Random conversations on every family's real template: rendered, parsed in chunks and bridged."""

import json
import math
import random
import warnings

import pytest
from pydantic import TypeAdapter

from endstop import ChatWarning, Conversation, Request
from endstop.chat.recorded import PromptOptions, render_history
from endstop.chat.reply import ReplyState, ReplyStream
from endstop.diagnose.round_trip import round_trip
from endstop.grammar.compiled import Compiler
from endstop.prepare import prepare
from tests.support.families import (
    MAIN,
    MODELS,
    TOOLS,
    USER,
    as_sampled,
    by_the_template,
    call,
    checkpoint_of,
    completion_of,
    results_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
WORDS = [
    "one two",
    "é界🦩",
    "a < b",
    "<b>x</b>",
    "{x}",
    "[1]",
    'say "hi"',
    "a\n\n  b",
    "C:\\n",
    "\ufdd0",
]
STRINGS = [*WORDS, "75001", "007", "1e3", "true", "[1, 2]", '{"a": 1}', "", " padded\n", "a,b:c}"]
STRINGS += ["</tool_call>", "x</function>y", "&amp;"]
VALUES = {
    "count": [0, -7, 10**20],
    "flag": [True, False],
    "items": [[], ["1", 2, None], [{"a": "é", "b": [True]}]],
    "note": [None, "12"],
    "options": [{}, {"a": {"b": "}"}, "c": None}],
    "ratio": [2, -0.5, 1e-07],
    "text": STRINGS,
}
_STATE = TypeAdapter(ReplyState)


def random_turn(rng, model):
    def words():
        return "W " + " ".join(rng.sample(WORDS, 2)) + "."

    calls = [
        call(
            {key: rng.choice(values) for key, values in VALUES.items() if rng.random() < 0.5},
            rng.choice(TOOLS)["function"]["name"],
            number,
        )
        for number in range(rng.randint(0, model.most_calls))
    ]
    has_content = not calls or (model.content_beside_calls and rng.random() < 0.5)
    turn = {"role": "assistant", "content": words() if has_content else ""}
    turn |= {"reasoning_content": "R" + words()} if rng.random() < 0.7 else {}
    return turn | ({"tool_calls": calls} if calls else {})


def rounds(name, seed):
    """The first messages, and then each assistant's turn with what answers it."""
    rng = random.Random(seed)
    start = [{"role": "system", "content": "Be brief."}][: rng.randint(0, 1)]
    yield [*start, {"role": "user", "content": rng.choice(WORDS)}]
    for number in range(4):
        turn = random_turn(rng, MODELS[name])
        said = f"{number} {rng.choice(WORDS)}"
        yield turn, results_of(turn, said) or [{"role": "user", "content": said}]


def in_chunks(reader, token_ids, rng):
    """As derender reads them, with the state saved as JSON after each chunk."""
    stream, parts, done = reader.stream(0), [], 0
    while done < len(token_ids):
        chunk = token_ids[done : (done := done + rng.choice([1, 1, 2, 9]))]
        parts.append(stream.feed(chunk, "stop" if done >= len(token_ids) else None))
        stream = ReplyStream(reader, _STATE.validate_json(_STATE.dump_json(stream.state)))
    calls = [each for part in parts for each in part.attempts]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


CASES = [(name, True) for name in MODELS] + [(name, False) for name in MAIN]


@pytest.mark.parametrize(("name", "has_ids"), CASES)
def test_turns_parse_back_and_bridge_as_the_template_does(name, has_ids):
    checkpoint = checkpoint_of(name, has_ids)
    assert checkpoint.chat_format.family.name == MODELS[name].family
    options = {"tools": TOOLS, "chat_template_kwargs": MODELS[name].arguments}
    for seed in range(6):
        messages, *turns = rounds(name, seed)
        chat, rng = Conversation(checkpoint, messages, **options), random.Random(seed)
        assert chat.token_ids == checkpoint.encode(by_the_template(name, messages))
        for turn, then in turns:
            text = as_sampled(name, turn, checkpoint.text_of(chat.token_ids))
            done = completion_of(checkpoint, chat.token_ids, text)
            reader = prepare(checkpoint, 1 << 20, chat.request()).sample.reply
            reasoning, content, calls = in_chunks(reader, done.token_ids, rng)
            thought = turn.get("reasoning_content", "")
            assert (reasoning, content.strip()) == (thought * (thought in text), turn["content"])
            functions = [{"name": each.name, "arguments": each.arguments} for each in calls]
            assert json.dumps(functions) == json.dumps(
                [c["function"] for c in turn.get("tool_calls", ())]
            )
            whole = checkpoint.chat_format.parse(done, tools=TOOLS)
            assert (whole.reasoning, whole.content, whole.attempts) == (reasoning, content, calls)

            before, messages = chat.token_ids + done.token_ids, [*messages, turn, *then]
            chat.extend(done, then)
            assert chat.token_ids[: len(before)] == before
            # The template may rewrite what came earlier, and gpt-oss's closes with another token.
            theirs = checkpoint.encode(
                by_the_template(name, messages).replace(
                    "<|end|><|start|>user", "<|return|><|start|>user"
                )
                if has_ids
                else by_the_template(name, messages)
            )
            ours = chat.token_ids[len(before) - (2 if has_ids else 0) :]
            assert theirs[-len(ours) :] == ours
            assert checkpoint.text_of(ours).count(then[0]["content"][:2]) >= len(then)


@pytest.mark.parametrize("name", MAIN)
def test_following_the_template_gives_its_ids_and_loses_no_sampled_token(name):
    checkpoint = checkpoint_of(name)
    options = {"tools": TOOLS, "chat_template_kwargs": MODELS[name].arguments}
    for seed in range(4):
        messages, *turns = rounds(name, seed)
        chat, sampled = Conversation(checkpoint, messages, history="template", **options), []
        for turn, then in turns:
            text = as_sampled(name, turn, checkpoint.text_of(chat.token_ids))
            chat.extend(done := completion_of(checkpoint, chat.token_ids, text), then)
            if turn.get("reasoning_content", "") not in text:
                del turn["reasoning_content"]
            messages, sampled = [*messages, turn, *then], sampled + done.token_ids
            assert checkpoint.text_of(chat.token_ids) == by_the_template(name, messages)
        rows = [row for s in chat.sequences for row in zip(s.token_ids, s.loss_mask, strict=True)]
        assert [token for token, counts in rows if counts] == sampled


def history_prompt(name, messages, tools=TOOLS, **options):
    chat_format = checkpoint_of(name).chat_format
    chat = chat_format.chat(messages, tools, MODELS[name].arguments, False)
    options = {"required_prefix": None, "follows_template": False, "stops": ()} | options
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", ChatWarning)
        token_ids = render_history(
            chat_format, chat, PromptOptions(messages, context_length=None, **options)
        )
    return token_ids, any("rendered anew" in str(each.message) for each in seen)


def recorded_history(name, seed):
    """As NeMo-Gym sends it, and the ids that it should give."""
    checkpoint, (messages, *turns) = checkpoint_of(name), rounds(name, seed)
    chat = Conversation(
        checkpoint, messages, tools=TOOLS, chat_template_kwargs=MODELS[name].arguments
    )
    for turn, then in turns * 3:  # long enough for the check to shorten its context
        text = as_sampled(name, turn, checkpoint.text_of(chat.token_ids))
        done = completion_of(checkpoint, chat.token_ids, text)
        ids = {"prompt_token_ids": chat.token_ids, "generation_token_ids": done.token_ids}
        chat.extend(done, then)
        messages = [*messages, chat.messages[-len(then) - 1] | ids, *then]
    return messages, chat.token_ids


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("seed", [0, 1])
def test_carried_ids_are_kept_until_any_message_is_edited(name, seed):
    messages, token_ids = recorded_history(name, seed)
    last = max(n for n, each in enumerate(messages) if each["role"] == "assistant")

    def without(keys, count=math.inf):
        return [
            {k: v for k, v in m.items() if k not in keys or n >= count}
            for n, m in enumerate(messages)
        ]

    ids = ("prompt_token_ids", "generation_token_ids")
    for same in (messages, without(["reasoning_content"]), without(ids, last)):
        assert history_prompt(name, same) == (token_ids, False)

    for number in random.Random(seed).sample(range(last + 1), 6):
        edited, message = list(messages), messages[number]
        if "tool_calls" in message:
            changed = [call({"count": 99}) | {"id": message["tool_calls"][0]["id"]}]
            edited[number] = message | {"tool_calls": changed + message["tool_calls"][1:]}
        else:
            edited[number] = message | {"content": message["content"][:-1]}
        bare = [{k: v for k, v in each.items() if k not in ids} for each in edited]
        assert history_prompt(name, edited) == (history_prompt(name, bare)[0], True)
        prefix = messages[last][ids[0]] + messages[last][ids[1]]
        assert history_prompt(name, edited, required_prefix=prefix)[0][: len(prefix)] == prefix
    first = next(n for n, each in enumerate(messages) if each["role"] == "assistant")
    third = [n for n, each in enumerate(messages) if each["role"] == "assistant"][2]
    assert history_prompt(name, messages[:first] + messages[third:])[1]
    assert history_prompt(name, messages, follows_template=True) == history_prompt(
        name, without(ids)
    )


@pytest.mark.parametrize(("name", "has_ids"), CASES)
def test_the_grammar_of_a_forced_call_admits_the_templates_own(name, has_ids):
    checkpoint, rng = checkpoint_of(name, has_ids), random.Random(0)
    options = {"tools": TOOLS, "chat_template_kwargs": MODELS[name].arguments}
    request = Request([{"role": "user", "content": "Hi"}], tool_choice="required", **options)
    grammar = Compiler(checkpoint).compile(
        "grammar", prepare(checkpoint, 1 << 20, request).resolved.grammar
    )
    for _ in range(12):
        turn = random_turn(rng, MODELS[name])
        turn["content"] = "" if "tool_calls" in turn else turn["content"]
        token_ids = checkpoint.encode(as_sampled(name, turn))[:-1]
        assert grammar.is_satisfied_by(token_ids, 0) == ("tool_calls" in turn), as_sampled(
            name, turn
        )


@pytest.mark.parametrize("name", MODELS)
def test_the_doctors_round_trip_passes(name):
    assert round_trip(checkpoint_of(name)) == {"render": None, "parse": None, "bridge": None}


def test_carried_ids_are_kept_beside_reasoning_that_the_template_never_shows():
    checkpoint, turn = checkpoint_of("qwen2_5"), {"role": "assistant", "content": "Yes"}
    prompt = history_prompt("qwen2_5", [USER])[0]
    by_letter = [
        *(t for c in "Yes" for t in checkpoint.encode(c)),
        *checkpoint.encode("<|im_end|>"),
    ]
    turn |= {"prompt_token_ids": prompt, "generation_token_ids": by_letter, "reasoning": "Hm"}
    token_ids, is_anew = history_prompt("qwen2_5", [USER, turn, USER])
    assert (token_ids[: len(prompt) + 4], is_anew) == (prompt + by_letter, False)
