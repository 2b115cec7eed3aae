import pytest
import torch

from endstop import LLM, CheckpointError
from tests.support import models

PROMPT = list(range(40))
SETTINGS = {"greedy": True, "ignore_eos": True, "logprobs": 0}


@pytest.mark.parametrize("runner", ["packed", "native"])
@pytest.mark.parametrize("source", ["folder", "parameters"])
def test_each_token_has_the_logprob_of_the_version_that_made_it(tmp_path, runner, source):
    folders = [
        models.save_tiny(tmp_path / str(s), "llama", s, tie_word_embeddings=True) for s in (0, 1)
    ]
    plain = dict(zip(["default", "1"], map(models.plain_model, folders), strict=True))
    with LLM(folders[0], runner=runner) as llm:
        stream = llm.stream(PROMPT, max_tokens=200, **SETTINGS)
        next(stream)
        [aborted] = stream.close()
        running = llm.stream(PROMPT[:33], max_tokens=220, **SETTINGS)
        next(running)
        assert (
            llm.update_weights(folders[1] if source == "folder" else plain["1"].named_parameters())
            == "1"
        )
        done = [
            llm.resume(aborted),
            list(running)[-1].completion,
            *llm.generate(PROMPT, max_tokens=3, **SETTINGS),
        ]
    assert [each["version"] for each in done[0].weight_versions] == ["default", "1"]
    for completion in done:
        token_ids, expected = completion.prompt_token_ids + completion.token_ids, []
        for each in completion.weight_versions:
            rows = models.plain_logprobs(plain[each["version"]], token_ids)[
                len(completion.prompt_token_ids) - 1 :
            ]
            expected += [
                float(rows[i, completion.token_ids[i]]) for i in range(each["start"], each["end"])
            ]
        assert completion.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"model.norm.wieght": torch.ones(32)}, "Did you mean"),
        ({"lm_head.weight": torch.ones(3)}, "shape"),
        ({"model.layers.0.input_layernorm.weight": torch.ones(32).to_sparse()}, "dense"),
    ],
)
def test_a_bad_update_changes_nothing(tiny, bad, message):
    before = tiny.generate(PROMPT, max_tokens=2, **SETTINGS)[0].token_ids
    with pytest.raises(CheckpointError, match=message):
        tiny.update_weights({"model.norm.weight": torch.zeros(32)} | bad)
    assert tiny.generate(PROMPT, max_tokens=2, **SETTINGS)[0].token_ids == before


@pytest.mark.parametrize("settings", [{"greedy": True}, {"beam_width": 2}])
def test_an_update_in_mid_prompt_scores_the_whole_prompt_anew(tiny_folder, tmp_path, settings):
    new = models.plain_model(models.save_tiny(tmp_path, "llama", 1))
    with LLM(tiny_folder, max_batch_tokens=16) as llm:
        engine = llm.backend.thread.engine
        step = engine.step

        def step_then_update():
            outcomes, engine.step = step(), step
            engine.update_weights(new.state_dict(), "1")
            return outcomes

        engine.step = step_then_update
        [done] = llm.generate(PROMPT, max_tokens=2, prompt_logprobs=0, **settings)
    rows = models.plain_logprobs(new, PROMPT)
    expected = [float(rows[place, token]) for place, token in enumerate(PROMPT[1:])]
    assert done.prompt_logprobs == pytest.approx(expected, abs=1e-3)
