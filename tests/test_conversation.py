import json

import pytest

from endstop import Conversation, PromptError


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
