import pytest
import torch

from endstop import LLM, Request
from tests.support import models

PROMPTS = ["The capital of France is", "def fibonacci(n):", "1, 2, 3, " * 20, "日本の首都は"]


@pytest.mark.parametrize("model", [models.SMOL, models.GPT2])
def test_greedy_equals_transformers_alone_and_in_a_mixed_batch(model, pinned_smol):
    greedy = [Request(prompt, greedy=True, max_tokens=20) for prompt in PROMPTS]
    others = [
        Request("Once", temperature=1.5, top_p=0.9, n=2, max_tokens=9, repetition_penalty=1.3),
        Request("A number:", regex=" [0-9]{3}", stop="the"),
    ]
    with LLM(model, params={"logprobs": 0}, max_batch_tokens=64) as llm:
        alone = [llm.generate(request)[0] for request in greedy]
        mixed = llm.generate(others + greedy)[3:]
    plain = models.plain_model(model)
    for completion, batched in zip(alone, mixed, strict=True):
        prompt = torch.tensor([completion.prompt_token_ids])
        output = plain.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=20,
            output_logits=True,
            return_dict_in_generate=True,
        )
        token_ids = output.sequences[0, prompt.shape[1] :].tolist()
        logprobs = [float(row[0].log_softmax(0).max()) for row in output.logits]
        for ours in (completion, batched):
            assert ours.token_ids == token_ids
            assert ours.logprobs == pytest.approx(logprobs, abs=1e-3)


def test_a_grammar_ends_on_an_eos_that_only_the_tokenizer_declares(eos_zero_folder):
    chat = [{"role": "user", "content": "Give me a number."}]
    with LLM(eos_zero_folder, params={"greedy": True, "regex": "[0-9]+", "max_tokens": 12}) as llm:
        union, only_zero, own_id = llm.generate(
            [
                Request(chat),
                Request(chat, ignore_eos=True, stop_token_ids=[0]),
                Request(chat, ignore_eos=True, stop_token_ids=[2]),
            ]
        )
    assert (union.text, union.token_ids[-1], union.stop_reason) == ("12345", 2, 2)
    assert only_zero.finish_reason == "length"
    assert own_id.token_ids == union.token_ids


def test_bad_words_ban_both_spellings(smol):
    [free] = smol.generate("The capital of France is", greedy=True, max_tokens=6)
    [banned] = smol.generate(
        "The capital of France is", greedy=True, max_tokens=6, bad_words="Paris"
    )
    assert "Paris" in free.text
    assert "Paris" not in banned.text
