"""Runs beside one release of the TensorRT-LLM stand-in: trtllm_in_process.py PROBE_FOLDER."""

import sys
import warnings

import tensorrt_llm  # first, since it brings the XGrammar that it pins

# isort: split
import pytest

from endstop import LLM, GenerationError
from endstop.diagnose.suite import run_suite
from tests.engines.behaviours import script
from tests.engines.declared import surprises
from tests.engines.trtllm_behaviours import (
    IN_PROCESS,
    PENALIZED,
    check_a_redraw_keeps_the_odds,
    check_penalties,
)

VERSION = tensorrt_llm.__version__


def check_the_suite(folder):
    with LLM(folder, "trtllm") as llm:
        assert (found := surprises(run_suite(llm), IN_PROCESS[VERSION])) == [], found
        check_a_redraw_keeps_the_odds(llm)


def check_flags_of_a_wrapped_engine(folder):
    engine = tensorrt_llm.LLM(folder, max_num_tokens=60, sampler_type="TRTLLMSampler")
    with LLM(folder, "trtllm", engine=engine) as llm:
        assert engine.steps == 0  # its owner may have put it to sleep
        check_penalties(llm)
        assert llm.generate(script("z~"), regex="yes|no", max_tokens=5)[0].text in ("yes", "no")
        with pytest.raises(GenerationError, match=r"has 61 tokens.* enable_chunked_prefill"):
            llm.generate([97] * 61, max_tokens=1)

    engine = tensorrt_llm.LLM(folder, speculative_config="MTP")
    with LLM(folder, "trtllm", engine=engine, strict=True) as llm:
        for settings in (PENALIZED, {"logit_bias": {97: -100}}):
            with pytest.raises(GenerationError, match=next(iter(settings))):
                llm.generate(script("aaa"), **settings)


def check_long_prompts_on_our_own_engine(folder):
    with LLM(folder, "trtllm", max_num_tokens=60) as llm:
        assert llm.generate([97] * 61, max_tokens=2)[0].text == "aa"


def check_logprobs_zero(folder):
    with LLM(folder, "trtllm") as llm:
        [done] = llm.generate(script("~"), greedy=True, max_tokens=1, logprobs=0)
        assert done.logprobs == pytest.approx([-0.916], abs=1e-3)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    check_the_suite(sys.argv[1])
    check_flags_of_a_wrapped_engine(sys.argv[1])
    check_long_prompts_on_our_own_engine(sys.argv[1])
    check_logprobs_zero(sys.argv[1])
    print("All checks passed.")
