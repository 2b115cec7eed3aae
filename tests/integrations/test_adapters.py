import asyncio
import runpy
from types import SimpleNamespace

import pytest
import torch

from endstop import LLM
from endstop.integrations.nemo_rl import NemoGeneration
from endstop.integrations.trl import rollout_func
from tests.engines.behaviours import script
from tests.support.scripted import ScriptedBackend


def test_nemo_rl_batches(probe_checkpoint):
    prompts = [script("a~!b"), [7, 7, *script("a!?b")]]
    data = {
        "input_ids": torch.tensor([prompts[0] + [258, 258], prompts[1]]),
        "input_lengths": torch.tensor([32, 34]),
        "stop_strings": [["!"], None],
    }

    async def by_row(adapter):
        return {index: row async for index, row in adapter.generate_async(data, greedy=True)}

    with LLM(probe_checkpoint, params={"max_tokens": 4, "temperature": 2}) as llm:
        batch = NemoGeneration(llm, 258).generate(data, greedy=True)
        rows = asyncio.run(by_row(NemoGeneration(llm)))
    expected = [[*prompts[0], *b"aA!"], [*prompts[1], *b"a!?b"]]
    assert batch["output_ids"].tolist() == [expected[0] + [258] * 3, expected[1]]
    assert [rows[index]["output_ids"][0].tolist() for index in (0, 1)] == expected
    assert batch["logprobs"][0].tolist() == pytest.approx([0] * 33 + [-0.9163] + [0] * 4, abs=1e-3)
    names = ("generation_lengths", "unpadded_sequence_lengths", "truncated")
    assert [batch[name].tolist() for name in names] == [[3, 4], [35, 38], [False, True]]


def test_the_nemo_rl_example(capsys, pinned_smol):
    runpy.run_module("examples.nemo_rl_batches")
    assert capsys.readouterr().out == "[8, 16] [False, True]\n"


@pytest.mark.filterwarnings("ignore")
def test_trl_trains_on_logprobs_that_match_its_own(pinned_smol):
    from examples import trl_grpo

    errors, norms = [], []
    with LLM(trl_grpo.MODEL, dtype="float32") as llm:
        rollout = rollout_func(llm)

        @torch.no_grad()
        def checked(prompts, trainer):
            assert prompts == [prompts[0]] * trainer.num_generations
            output = rollout(prompts, trainer)
            for prompt, sampled, ours in zip(*list(output.values())[:3], strict=True):
                token_ids = torch.tensor([prompt + sampled], device=trainer.model.device)
                theirs, *_ = trainer._get_per_token_logps_and_entropies(
                    trainer.model, token_ids, torch.ones_like(token_ids), len(sampled)
                )
                errors.append(float((theirs[0].cpu() - torch.tensor(ours)).abs().max()))
            norms.append(llm.generate("a b", max_tokens=1, prompt_logprobs=0)[0].prompt_logprobs[0])
            return output

        trl_grpo.train(checked)
    print(f"The largest difference is {max(errors):.1e}")
    assert (len(errors), len(set(norms))) == (12, 3)  # the weights moved at each step
    assert max(errors) < 1e-3


@pytest.mark.filterwarnings("ignore")
def test_lm_eval_gets_the_answers_of_its_own_hf_model(pinned_smol):
    from examples.lm_eval_task import TASK, evaluate

    scoring = {k: v for k, v in TASK.items() if k not in ("generation_kwargs", "metric_list")}
    scoring |= {"output_type": "loglikelihood"}
    ours, theirs = (
        [
            [each["resps"][0][0] for each in evaluate(model, task)["samples"]["capitals"]]
            for task in (TASK, scoring)
        ]
        for model in ("endstop", "hf")
    )
    assert ours[0] == theirs[0]
    assert " Paris" in ours[0]
    for (logprob, is_greedy), expected in zip(ours[1], theirs[1], strict=True):
        assert (logprob, is_greedy) == (pytest.approx(expected[0], abs=1e-3), expected[1])


@pytest.mark.parametrize("closer", ["</think>", "[done]"])
def test_lm_evals_stops_wait_for_the_end_of_the_reasoning(byte_checkpoint, closer):
    from endstop.integrations.lm_eval import EndstopLM

    backend = ScriptedBackend([*f"<think>a\n\nb{closer} 42\n\nmore".encode(), 256])
    asked = SimpleNamespace(args=("Q:", {"until": ["\n\n"], "max_gen_toks": 99}))
    with LLM(byte_checkpoint, backend) as llm:
        assert EndstopLM(llm, think_end_token=closer).generate_until([asked]) == ["42"]
        assert EndstopLM(llm).generate_until([asked]) == ["<think>a"]
