import itertools

import pytest
import torch

from endstop import LLM, Request, SamplingError
from tests.support import models

CHAT = [{"role": "user", "content": "Say hello."}]


@pytest.fixture(scope="module")
def plain_smol():
    return models.plain_model(models.smol_folder())


@pytest.mark.parametrize(
    ("prompt", "length_penalty", "min_tokens"),
    [("The capital of France is", 1.0, 0), (CHAT, 1.0, 0), (CHAT, 0.0, 0), (CHAT, -0.5, 4)],
)
def test_beams_equal_transformers(smol, plain_smol, prompt, length_penalty, min_tokens):
    settings = {
        "length_penalty": length_penalty,
        "max_new_tokens": 14,
        "min_new_tokens": min_tokens,
    }
    ours = smol.generate(Request(prompt), beam_width=4, n=3, **settings)
    token_ids = torch.tensor([ours[0].prompt_token_ids])
    theirs = plain_smol.generate(
        token_ids,
        attention_mask=torch.ones_like(token_ids),
        num_beams=4,
        num_return_sequences=3,
        early_stopping="never",
        **settings,
    )[:, token_ids.shape[1] :].tolist()
    assert [c.token_ids for c in ours] == [row[: [*row, 2].index(2) + 1] for row in theirs]


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
def test_a_wide_search_finds_the_best_under_stops_and_a_grammar(tiny, tiny_folder, length_penalty):
    """Thirty-two beams hold every string of five letters, so brute force must agree."""
    model, endings = models.plain_model(tiny_folder), set()
    for letters in itertools.product("ab", repeat=5):
        text = "".join(letters)
        found = text.find("ba", 1)  # one that ends in the first two tokens is ignored
        endings.add(text[: found + 2] if found > 0 else text)

    def logprobs(text):
        rows = models.plain_logprobs(model, [120, *text.encode()])
        return [float(rows[i, token]) for i, token in enumerate(text.encode())]

    best = sorted(endings, key=lambda text: -sum(logprobs(text)) / len(text) ** length_penalty)[:4]
    settings = {"regex": "[ab]{9}", "stop": "ba", "min_tokens": 2, "max_tokens": 5, "logprobs": 1}
    done = tiny.generate("x", beam_width=32, n=4, length_penalty=length_penalty, **settings)
    assert [bytes(each.token_ids).decode() for each in done] == best
    for each, text in zip(done, best, strict=True):
        assert each.logprobs == pytest.approx(logprobs(text), abs=1e-4)
        assert each.stop_reason == ("ba" if text.endswith("ba") else None)


@pytest.mark.parametrize("runner", ["packed", "native"])
def test_a_search_is_the_same_when_its_beams_must_take_turns(tiny, byte_checkpoint, runner):
    requests = [
        Request("a" * 20, beam_width=5, n=2),
        Request("b", seed=1),
        Request("c", beam_width=3),
    ]
    options = {"kv_cache_bytes": 80 * 256, "max_model_len": 64, "max_sequences": 3}
    with LLM(byte_checkpoint, runner=runner, **options) as llm:
        assert llm.generate(requests, max_tokens=20) == tiny.generate(requests, max_tokens=20)


def test_too_few_sequences_and_aborts(tiny):
    results = tiny.generate("x", beam_width=4, n=3, choice=["a", "b"], return_exceptions=True)
    assert sorted(each.text for each in results[:2]) == ["a", "b"]
    assert isinstance(results[2], SamplingError)
    stream = tiny.stream(
        ["x", Request("y", beam_width=1)], beam_width=8, min_tokens=100, max_tokens=100
    )
    next(stream)
    aborted, _ = stream.close()
    assert (aborted.finish_reason, len(tiny.resume(aborted).token_ids)) == ("abort", 100)
