import json

import pytest

from endstop import Conversation, PromptError
from tests.support.dialects import in_the_loss
from tests.support.families import USER, checkpoint_of, completion_of


def test_sampled_ids_stay_and_inserted_ones_are_outside_the_loss(tiny):
    chat = Conversation(tiny.checkpoint, [{"role": "user", "content": "q"}])
    [ended] = tiny.generate(chat.token_ids, choice=["a"], logprobs=0)
    chat.extend(ended, {"role": "tool", "content": "r"})
    [stopped] = tiny.generate(chat.token_ids, choice=["b!c"], stop="!", logprobs=0)
    chat.extend(stopped, [{"role": "user", "content": "s"}])
    [cut] = tiny.generate(chat.token_ids, choice=["de"], max_tokens=1, logprobs=0)
    chat.extend(cut, " then")
    assert tiny.checkpoint.text_of(chat.token_ids) == (
        "[user]q<|eos|>[assistant]a<|eos|>[tool]r<|eos|>"
        "[assistant]b!<|eos|>[user]s<|eos|>[assistant]d then"
    )
    rows = list(zip(chat.token_ids, chat.logprobs, chat.loss_mask, strict=True))
    sampled = [
        pair for c in (ended, stopped, cut) for pair in zip(c.token_ids, c.logprobs, strict=True)
    ]
    assert [(token, logprob) for token, logprob, counts in rows if counts] == sampled
    with pytest.raises(PromptError, match="not generated from"):
        chat.extend(ended)


@pytest.mark.parametrize("then", [None, 0, 1.5])
def test_what_is_no_text_or_message_is_refused_and_changes_nothing(tiny, then):
    chat = Conversation(tiny.checkpoint, [USER])
    [done] = tiny.generate(chat.token_ids, max_tokens=1)
    with pytest.raises(PromptError, match=f"text, a message or messages, not {then}"):
        chat.extend(done, then)
    assert chat.token_ids == done.prompt_token_ids


def test_a_turn_without_logprobs_leaves_none_and_not_zeros(tiny):
    chat = Conversation(tiny.checkpoint, "q")
    for settings in ({}, {"logprobs": 0}):
        chat.extend(tiny.generate(chat.token_ids, max_tokens=2, **settings)[0])
        assert chat.logprobs is None


@pytest.mark.filterwarnings("error::endstop.ChatWarning")
def test_the_tool_loop_example(pinned_smol):
    from examples import tool_loop

    chat = tool_loop.main()
    [call], result = chat.messages[1]["tool_calls"], chat.messages[2]
    arguments = json.loads(call["function"]["arguments"])
    assert (result["tool_call_id"], int(result["content"])) == (
        call["id"],
        arguments["a"] * arguments["b"],
    )
    assert result["content"] in chat.messages[3]["content"]
    assert [logprob < 0 for logprob in chat.logprobs] == list(map(bool, chat.loss_mask))


def test_forks_go_on_apart_and_count_what_they_share_once(tiny):
    chat, samples = Conversation(tiny.checkpoint, [{"role": "user", "content": "q"}]), []

    def take_a_turn(branch, said):
        samples.extend(tiny.generate(branch.request(choice=[said], logprobs=0)))
        branch.extend(samples[-1], {"role": "user", "content": "r"})

    take_a_turn(chat, "a")
    fork = chat.fork()
    take_a_turn(fork, "b")
    take_a_turn(chat, "c")
    take_a_turn(fork.fork(), "d")
    assert [each.messages[3]["content"] for each in (chat, fork)] == ["c", "b"]
    assert [len(each.messages) for each in (chat, fork)] == [5, 5]
    assert (sum(chat.loss_mask), len(chat.loss_mask)) == (4, len(chat.token_ids))
    assert fork.trajectories == chat.trajectories
    counted = in_the_loss(map(vars, chat.trajectories))
    assert counted == sorted((tuple(c.prompt_token_ids), tuple(c.token_ids)) for c in samples)
    assert [sum(each.loss_mask) for each in chat.trajectories] == [2, 6]


def test_one_sample_counts_once_however_many_forks_answer_it(tiny):
    chat = Conversation(tiny.checkpoint, [{"role": "user", "content": "q"}])
    [first], [equal] = (tiny.generate(chat.request(greedy=True, max_tokens=2)) for _ in range(2))
    for done, answer in ((first, "a"), (first, "b"), (equal, "c")):
        (fork := chat.fork()).extend(done, {"role": "user", "content": answer})
        fork.extend(tiny.generate(fork.request(max_tokens=1))[0])
    in_loss = [[turn["in_loss"] for turn in each.turns] for each in chat.trajectories]
    assert in_loss == [[False, True], [True, True], [True, True]]


def test_a_system_message_that_the_template_moves_is_never_lost():
    checkpoint, rule = checkpoint_of("deepseekv3"), {"role": "system", "content": "A new rule"}
    sampled, by_template = (
        Conversation(checkpoint, [USER], history=h) for h in ("sampled", "template")
    )
    done = completion_of(checkpoint, sampled.token_ids, "One")
    with pytest.raises(PromptError, match="moves a later system message"):
        sampled.extend(done, [rule, USER])
    by_template.extend(done, [rule, USER])
    assert "A new rule" in checkpoint.text_of(by_template.token_ids)
