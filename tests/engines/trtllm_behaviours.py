"""What the tests expect of each release of the TensorRT-LLM stand-in, in process and over HTTP."""

import pytest

from tests.engines.behaviours import script

_IGNORED = {
    *("presence_penalty counts the output", "frequency_penalty counts the output"),
    *("repetition_penalty counts the prompt", "min_p", "top_p before min_p"),
    "a seed replays its sample",
}
_NEVER = {"tempered logprobs", "prompt logprobs"}
_UNLIKELY = "top logprobs beside an unlikely token"
_NOT_OVER_HTTP = {"processed logprobs", "top logprobs", _UNLIKELY}
IN_PROCESS = {
    "1.2.1": {*_IGNORED, *_NEVER, "raw logprobs", "processed logprobs", _UNLIKELY},
    "1.3.0rc14": {*_IGNORED, *_NEVER},
}
OVER_HTTP = {
    "trtllm-1.2.1": {*_IGNORED, "logprobs"},
    "trtllm-1.3.0rc14": {*_IGNORED, *_NEVER, *_NOT_OVER_HTTP},
    "trtllm": {*_NEVER, *_NOT_OVER_HTTP},
}
PENALIZED = {"frequency_penalty": 0.3, "greedy": True, "max_tokens": 6}


def check_penalties(llm):
    """The die's faces are in the prompt, and only their uses in the output may count."""
    prompt = [*b"AAAAAAAAB", *script("~~~~~~")]
    [whole] = llm.generate(prompt, **PENALIZED)
    assert (whole.text, whole.approximate) == ("AABACB", []), whole
    cut = whole.to_dict() | {"token_ids": whole.token_ids[:2], "finish_reason": "abort"}
    resumed = llm.resume(type(whole)(**cut, params=whole.params))
    assert (resumed.text, resumed.approximate) == ("AABACB", []), resumed


def check_a_redraw_keeps_the_odds(llm):
    """With the die's likeliest faces banned, D is twice as likely as E, and then the bias acts."""
    settings = {"grammar": "root ::= Token(68) | Token(69)", "n": 200, "seed": 0, "max_tokens": 1}
    for bias, share in ({}, 2 / 3), ({69: 1.386}, 1 / 3):
        texts = [each.text for each in llm.generate(script("~"), logit_bias=bias, **settings)]
        assert set(texts) == {"D", "E"}
        assert texts.count("D") / len(texts) == pytest.approx(share, abs=0.15)
