"""`endstop check` on what trainers deploy: older engines, routers and deterministic SGLang."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from endstop import LLM, EngineError
from testbed.launch import family_of, serve
from tests.engines.behaviours import script
from tests.engines.declared import DECLARED
from tests.support.models import smol_folder

DETERMINISTIC = ("--enable-deterministic-inference",)
WRONG_TOPS = {"top logprobs beside an unlikely token"}
ONE_SEED = {"unseeded requests share no sample", "an unseeded group has no equal samples"}
NO_SEED = {"a seed replays its sample"}
BIAS = {"logit_bias"}
MIN_P = {"min_p", "top_p before min_p"}
DEPLOYED_FAULTS = WRONG_TOPS | ONE_SEED | NO_SEED | BIAS

# name: the engine with its arguments, its router, which of DEPLOYED_FAULTS it has as it is, and
# what Endstop may declare beyond what it does on the newest release. Neighbours share an engine.
TARGETS = {
    "vllm-0.25": (("vllm-0.25",), None, WRONG_TOPS, set()),
    "vllm-router": (("vllm-0.25",), "vllm-router", WRONG_TOPS, set()),
    "sglang-0.5": (("sglang-0.5",), None, NO_SEED, NO_SEED),
    "sglang-router": (("sglang-0.5",), "sglang-router", NO_SEED | BIAS, NO_SEED | BIAS),
    "sglang-0.5-deterministic": (("sglang-0.5", *DETERMINISTIC), None, ONE_SEED, MIN_P),
    "sglang-router-deterministic": (
        ("sglang-0.5", *DETERMINISTIC),
        "sglang-router",
        ONE_SEED | BIAS,
        MIN_P | BIAS,
    ),
    "sglang-deterministic": (("sglang", *DETERMINISTIC), None, ONE_SEED, set()),
}


@pytest.fixture(scope="module")
def url_of(probe_folder, tmp_path_factory):
    """Starts an engine, and keeps it until another is asked for."""
    running = {}
    with ExitStack() as stack:

        def url_of(engine, *arguments):
            if (engine, arguments) not in running:
                stack.close()
                running.clear()
                log = tmp_path_factory.mktemp(engine) / "log"
                server = serve(engine, probe_folder, None, arguments, log)
                running[engine, arguments] = stack.enter_context(server)
            return running[engine, arguments]

        yield url_of


@pytest.mark.parametrize("target", TARGETS)
def test_check_finds_the_faults_and_endstop_leaves_none_silent(
    target, url_of, endstop, probe_folder, tmp_path
):
    engine, router, faults, declared = TARGETS[target]
    backend, url = family_of(engine[0]), url_of(*engine)
    with ExitStack() as stack:
        if router:
            url = stack.enter_context(serve(router, probe_folder, None, [url], tmp_path / "log"))
        done = endstop("check", probe_folder, "--url", url, "--json")
        assert done.status == 1, done.err
        with pytest.raises(EngineError, match="tokenizer is not that of"):
            LLM(smol_folder(), backend, url).generate("a b c", max_tokens=1)
        with LLM(probe_folder, backend, url) as llm:  # it is still alive
            assert llm.generate(script("hi"), max_tokens=2)[0].text == "hi"
    if folder := os.environ.get("ENDSTOP_KEEP_REPORTS"):
        Path(folder, f"{target}.json").write_text(done.out)

    report = json.loads(done.out)
    assert report["backend"] == backend
    as_it_is = {case["name"]: case["engine"]["status"] for case in report["cases"]}
    assert {name for name in DEPLOYED_FAULTS if as_it_is[name] == "differs"} == faults
    assert list(as_it_is.values()).count("same") > 50
    allowed = DECLARED[backend] | declared
    assert [
        (case["name"], case["endstop"])
        for case in report["cases"]
        if case["endstop"]["status"] != "same"
        and not (case["name"] in allowed and is_declared(case["endstop"]))
    ] == []


def is_declared(cell):
    return cell["status"] == "approximate" or "backend refuses" in cell["actual"]
