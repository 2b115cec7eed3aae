"""SmolLM2-135M on vLLM and SGLang with the plug-in: its seeds, and its cost against a plain engine.

Usage: python -m benchmarks.plugins [seeds] [rate] [vllm] [sglang]
"""

import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.engine import fresh_prompts
from benchmarks.timing import median_seconds
from endstop import LLM, ApproximateWarning
from testbed.launch import serve
from tests.support.models import smol_folder
from tests.support.varied import differences, varied_requests

SAMPLES, PROMPTS, N, NEW_TOKENS = 200, 4, 8, 32
SETTINGS = {
    "Top-p, logprobs": {"temperature": 0.7, "top_p": 0.9, "logprobs": 0},
    "No filter, logprobs": {"logprobs": 0},
    "Greedy": {"greedy": True},
}


@contextmanager
def running(engine, plugin):
    with (
        tempfile.NamedTemporaryFile() as log,
        serve(engine, smol_folder(), log=Path(log.name), plugin=plugin) as url,
        LLM(smol_folder(), engine, url) as llm,
    ):
        assert llm.backend.replays_seeds == plugin
        yield llm


def seeds(engine, inside):
    requests = varied_requests(SAMPLES)
    with LLM(smol_folder()) as embedded:
        ours = embedded.generate(requests)
    near_ties, error = differences(
        smol_folder(), inside.checkpoint, ours, inside.generate(requests)
    )
    print(
        f"{engine}: {SAMPLES - len(near_ties)} of {SAMPLES} samples equal the embedded engine's, "
        f"with logprobs within {error:.0e}. {sum(near_ties)} of the others part at a near-tie."
    )


def rate(engine, plain, inside):
    """The prompts are short, so that decoding takes most of the time."""

    def rollouts(llm, settings):
        prompts = fresh_prompts(PROMPTS, 16)
        llm.generate(prompts, n=N, max_tokens=NEW_TOKENS, ignore_eos=True, **settings)

    for name, settings in SETTINGS.items():
        works = [partial(rollouts, llm, settings) for llm in (plain, inside)]
        own, ours = (PROMPTS * N * NEW_TOKENS / each for each in median_seconds(works, 5))
        print(f"{engine}, {name}: {ours:.0f} tokens/s, {ours / own:.2f} x plain ({own:.0f})")


def chosen(names):
    return [name for name in names if name in sys.argv] or names


if __name__ == "__main__":
    warnings.simplefilter("ignore", ApproximateWarning)
    parts = chosen(["seeds", "rate"])
    for engine in chosen(["vllm", "sglang"]):
        with ExitStack() as stack:
            inside = stack.enter_context(running(engine, plugin=True))
            if "seeds" in parts:
                seeds(engine, inside)
            if "rate" in parts:
                rate(engine, stack.enter_context(running(engine, plugin=False)), inside)
