import random

import pytest

from endstop import LLM, RefusedError, Request, SettingError
from tests.support import models


def mixed_requests():
    rng = random.Random(2)
    kinds = [
        {"greedy": True},
        {"temperature": 0.3, "top_p": 0.9},
        {"top_k": 2, "stop": ["\x7f", "e"], "min_tokens": 5},
        {"regex": "(ab|cd)+", "min_tokens": 20, "stop": "cdcdab"},
        {"greedy": True, "frequency_penalty": 0.2, "repetition_penalty": 1.05},
        {
            "logit_bias": {97: 9, 98: 9},
            "bad_words": ["aaa"],
            "stop_token_ids": [98],
            "min_tokens": 30,
        },
        {"logit_bias": {97: 20}, "prompt_logprobs": 1, "logprobs_mode": "processed"},
        {"beam_width": 2},
    ]
    return [
        Request(
            [rng.choice(b"abcd") for _ in range(rng.randint(1, 40))], seed=i, logprobs=2, **kind
        )
        for i, kind in enumerate(kinds * 2)
    ]


@pytest.fixture(scope="module")
def plain_results(tiny):
    return [tiny.generate(request, max_tokens=50)[0] for request in mixed_requests()]


@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("draft", ["lookup", "itself", "another model"])
def test_drafts_change_nothing(plain_results, tiny_folder, tmp_path, draft, crowded):
    drafts = {"lookup": "lookup", "itself": tiny_folder}
    options = {"draft": drafts.get(draft) or models.save_tiny(tmp_path, "qwen3", seed=1)}
    if crowded:
        options |= {"kv_cache_bytes": 100_000, "max_batch_tokens": 24, "max_model_len": 96}
    with LLM(tiny_folder, **options) as llm:
        drafted = llm.generate(mixed_requests(), max_tokens=50)
    for plain, ours in zip(plain_results, drafted, strict=True):
        assert (ours.token_ids, ours.text, ours.stop_reason) == (
            plain.token_ids,
            plain.text,
            plain.stop_reason,
        )
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
        assert ours.prompt_logprobs == pytest.approx(plain.prompt_logprobs, abs=1e-4)
        assert list(map(list, ours.top_logprobs)) == list(map(list, plain.top_logprobs))


@pytest.mark.parametrize(
    ("draft", "settings"), [("lookup", {"regex": "(abc)+"}), (None, {"temperature": 1.5})]
)
def test_good_drafts_save_steps(tiny_folder, draft, settings):
    with LLM(tiny_folder, draft=draft or tiny_folder) as llm:
        llm.generate("abcabc", max_tokens=60, min_tokens=60, seed=0, **settings)
        assert llm.backend.thread.engine.steps <= 14


def test_drafts_that_cannot_work_are_refused(tiny_folder, probe_folder):
    with pytest.raises(RefusedError, match="native runner"):
        LLM(tiny_folder, draft="lookup", runner="native")
    with pytest.raises(SettingError, match="another vocabulary"):
        LLM(tiny_folder, draft=probe_folder)
