"""TensorRT-LLM's releases and flags. All of it runs on the stand-in, with the real XGrammar."""

import asyncio
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from endstop import LLM, AsyncLLM, GenerationError
from endstop.contract.errors import ContextLengthError
from endstop.diagnose.probe import write_model
from endstop.diagnose.suite import run_suite
from testbed import launch
from tests.engines.behaviours import script
from tests.engines.declared import surprises
from tests.engines.trtllm_behaviours import (
    IN_PROCESS,
    OVER_HTTP,
    PENALIZED,
    check_a_redraw_keeps_the_odds,
    check_penalties,
)

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
FLAGS = {
    "trtllm-1.2.1": [],
    "trtllm-1.3.0rc14": ["guided_decoding_backend=xgrammar"],
    "trtllm": ["max_num_tokens=1000"],
}


@pytest.fixture(scope="module")
def url_of(probe_folder):
    with ExitStack() as stack:
        yield {
            engine: stack.enter_context(launch.serve(engine, probe_folder, None, flags))
            for engine, flags in FLAGS.items()
        }


@pytest.mark.parametrize("engine", FLAGS)
def test_the_suite_over_http(engine, url_of, probe_folder):
    with LLM(probe_folder, "trtllm", url_of[engine]) as llm:
        assert surprises(run_suite(llm), OVER_HTTP[engine]) == []


@pytest.mark.parametrize("version", IN_PROCESS)
def test_in_process(version, probe_folder, tmp_path):
    command = [sys.executable, Path(__file__).with_name("trtllm_in_process.py"), probe_folder]
    log, variables = tmp_path / "log", launch.environment(f"trtllm-{version}", tmp_path)
    with log.open("w") as output, launch.running(command, variables, output) as process:
        process.wait(600)
    assert "All checks passed." in log.read_text(), log.read_text()[-6000:]


def test_penalties_leave_out_the_prompt(url_of, probe_folder):
    with LLM(probe_folder, "trtllm", url_of["trtllm"]) as llm:
        check_penalties(llm)


def test_a_redraw_keeps_the_odds(url_of, probe_folder):
    with LLM(probe_folder, "trtllm", url_of["trtllm"]) as llm:
        check_a_redraw_keeps_the_odds(llm)


def test_a_grammar_comes_before_the_filters_or_is_approximate(url_of, probe_folder):
    """The probe has two EOS ids, so the grammar that is sent has to name one of them."""
    for engine, approximate in ("trtllm-1.3.0rc14", []), ("trtllm", ["regex"]):
        with LLM(probe_folder, "trtllm", url_of[engine]) as llm:
            samples = llm.generate(script("~"), regex="[CDE]", top_k=2, n=60, max_tokens=1)
        assert {each.text for each in samples} == {"C", "D"}
        assert all(each.approximate == approximate for each in samples)


def test_max_num_tokens_is_explained(url_of, probe_folder):
    with LLM(probe_folder, "trtllm", url_of["trtllm"]) as llm:
        [done] = llm.generate([97] * 1000, max_tokens=4)
        with pytest.raises(ContextLengthError, match=r"1,001 tokens.*1,000.*chunked_prefill"):
            list(llm.stream([97] * 1001, max_tokens=4))
        cut = done.to_dict() | {"token_ids": done.token_ids[:2], "finish_reason": "abort"}
        with pytest.raises(ContextLengthError, match=r"1,002 tokens.*chunked_prefill"):
            llm.resume(type(done)(**cut, params=done.params))


def test_fresh_replicas_that_ignore_seeds_and_one_that_restarts(probe_folder, tmp_path):
    """The model is padded beyond its tokenizer, as Qwen's is, so the old server takes no bias."""
    padded = shutil.copytree(probe_folder, tmp_path / "padded")
    write_model(padded, 520, 256)
    port, old = launch.free_port(), "trtllm-1.3.0rc14"

    async def main(stack):
        urls = [
            stack.enter_context(launch.serve(old, padded, each, [flag]))
            for each, flag in ((port, "guided_decoding_backend=llguidance"), (None, "revision=1"))
        ]
        async with AsyncLLM(padded, "trtllm", urls[0]) as llm:
            async with AsyncLLM(padded, "trtllm", urls[1]) as other:
                rolls = [
                    await each.generate(script("~" * 32), max_tokens=32) for each in (llm, other)
                ]
            assert rolls[0][0].text != rolls[1][0].text
            for settings in (PENALIZED, {"logit_bias": {97: -100}}):
                with pytest.raises(GenerationError, match=f"refuses {next(iter(settings))}"):
                    await llm.generate(script("a"), **settings)
            [done] = await llm.generate(script("~"), greedy=True, regex="C", max_tokens=1)
            assert done.text == "C"

            stack.close()
            stack.enter_context(launch.serve("trtllm", padded, port))
            [done] = await llm.generate(script("~~~~~~"), logit_bias={69: -100}, **PENALIZED)
            assert (done.text, done.approximate) == ("AABACB", [])

    with ExitStack() as stack:
        asyncio.run(main(stack))
