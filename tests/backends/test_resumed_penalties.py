import dataclasses
import random
from collections import Counter

import pytest

from endstop import LLM, Request
from endstop.backends.adapters import load_adapter
from endstop.backends.outside.bans import Bans
from endstop.backends.outside.leg_planner import LegPlanner
from endstop.backends.protocol import Job
from endstop.prepare import prepare
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving


def costs(params, output):
    return {
        token: params.presence_penalty + params.frequency_penalty * count
        for token, count in Counter(output).items()
    }


def test_a_resumed_leg_has_the_contracts_penalties_or_says_that_it_has_not(probe_checkpoint):
    draw, dialect = random.Random(0), load_adapter("vllm").dialect.changed(max_bias_ids=6)
    exact = set()
    for _ in range(300):
        settings = {
            f"{kind}_penalty": draw.choice([0, 0.5, -1]) for kind in ("presence", "frequency")
        }
        request = Request([1], logit_bias={3: 2, 20: 1}, greedy=draw.random() < 0.3, **settings)
        before, after = (draw.choices(range(9), k=draw.randint(1, 9)) for _ in "ab")
        sample = prepare(probe_checkpoint, 99, request).sample
        sample = dataclasses.replace(sample, output_token_ids=tuple(before))
        job = Job(sample, strict=draw.random() < 0.3)
        leg = LegPlanner(dialect, job).leg(Bans(job, 256), None)
        bias, fits = leg.params.logit_bias, len({3, 20, *before}) <= 6
        assert len(bias) <= 6
        assert bias[20] == 1
        insists = job.strict or not sample.params.temperature
        assert (leg.params.max_tokens == 1) == bool(
            fits and insists and settings["presence_penalty"]
        )
        assert not (leg.verdicts and fits and insists)
        after = after[: leg.params.max_tokens - 1]
        right, in_engine = costs(sample.params, before + after), costs(leg.params, after)
        is_exact = all(
            bias.get(token, 0) - in_engine.get(token, 0)
            == sample.params.logit_bias.get(token, 0) - right.get(token, 0)
            for token in range(9)
        )
        assert is_exact or leg.verdicts
        exact.add(is_exact)
    assert exact == {True, False}


@pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
@pytest.mark.parametrize(
    ("settings", "strict", "requests", "approximate"),
    [
        ({"frequency_penalty": 0.5}, False, 2, []),
        ({"presence_penalty": 0.5}, False, 2, ["presence_penalty"]),
        ({"presence_penalty": 0.5}, True, 19, []),
        ({"presence_penalty": 0.5, "greedy": True}, False, 19, []),
    ],
)
def test_what_a_dropped_connection_costs(probe_checkpoint, settings, strict, requests, approximate):
    with (
        serving(FakeVllm()) as fake,
        LLM(probe_checkpoint, "vllm", fake.url, strict=strict, always_stream=True) as llm,
    ):
        fake.faults = [("cut", 300)]  # after two tokens
        [done] = llm.generate(script("abc"), max_tokens=20, **settings)
    assert (len(done.token_ids), len(fake.requests), done.approximate) == (
        20,
        requests,
        approximate,
    )
