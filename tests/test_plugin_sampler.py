"""The plug-ins' common part, from the client's order to its reading of the records."""

import asyncio
import json
import math
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from endstop import Request, SamplingError, plugins
from endstop.backends.adapters import vllm
from endstop.backends.outside import plugin_wire as wire
from endstop.backends.outside.bans import Bans
from endstop.backends.outside.plugin_planner import PluginPlanner, with_plugin
from endstop.backends.protocol import Job
from endstop.contract.sample import Chunk
from endstop.engine.mask_turn import MaskTurn
from endstop.engine.sequence import Sequence
from endstop.grammar.cache import GrammarCache
from endstop.plugins.request import PluginRequest, read_order
from endstop.plugins.step import Place, sample_step
from endstop.prepare import prepare
from endstop.sampling.reference import sample_row
from tests.support.models import VOCAB_SIZE
from tests.support.varied import varied_requests

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def job_for(checkpoint, request, output=()):
    sample = replace(prepare(checkpoint, 999, request).sample, output_token_ids=tuple(output))
    return Job(sample, asyncio.run(GrammarCache(checkpoint).get(sample.params, sample.reasoning)))


def place_for(job, number):
    """As an engine would have it for the leg's first token."""
    leg = PluginPlanner(with_plugin(vllm.DIALECT), job).leg(
        Bans(job, VOCAB_SIZE), job.sample.params.seed
    )
    prompt = leg.prompt_token_ids
    request = PluginRequest(leg.order, len(prompt), VOCAB_SIZE)
    return Place(number, request, len(prompt), lambda start, stop: prompt[start:stop])


def read(step, row, params):
    record = step.records[row, : step.lengths[row]].tolist()
    chunk = Chunk([max(0, record[wire.TOKEN])], kept_sets=[record])
    return wire.read_records(chunk, params) or chunk


def test_resumed_requests_among_other_clients_equal_the_reference(byte_checkpoint):
    rng, jobs = random.Random(0), []
    for request in varied_requests(120, return_kept_sets=True):
        start = b'{"city' if request.params.json_schema else b"ath"
        jobs.append(job_for(byte_checkpoint, request, start[: rng.randint(1, 3)]))
    logits = 3 * torch.randn(2 * len(jobs), VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    step = sample_step(
        logits.to(DEVICE), None, [place_for(job, 2 * n) for n, job in enumerate(jobs)]
    )
    token_ids = torch.full([len(logits)], 5, dtype=torch.int32, device=DEVICE)
    step.replace_tokens(token_ids)
    assert token_ids[1::2].tolist() == [5] * len(jobs)
    for number, job in enumerate(jobs):
        [row] = Sequence(job.sample, job.grammar, byte_checkpoint).rows([], MaskTurn())
        expected, got = sample_row(logits[2 * number], row), read(step, number, row.params)
        assert got.token_ids == [expected.token_id] == [int(token_ids[2 * number])]
        assert got.logprobs == pytest.approx([expected.logprob], abs=1e-3, rel=1e-5)
        assert list(got.top_logprobs[0]) == list(expected.top_logprobs or ())
        assert got.kept_sets == [list(expected.kept_set)]


def test_a_row_that_fails_fails_alone(byte_checkpoint):
    job = job_for(byte_checkpoint, Request("a", seed=0))
    logits = torch.zeros(4, VOCAB_SIZE, device=DEVICE)
    logits[0, 3], logits[1] = math.nan, -math.inf
    places = [place_for(job, n) for n in range(4)]
    places[2] = places[2]._replace(request=None)
    step = sample_step(logits, None, places)
    *failures, sound = (read(step, row, job.sample.params) for row in range(4))
    assert [type(each) for each in failures] == [SamplingError] * 3
    assert len(set(map(str, failures))) == 3
    step.replace_tokens(token_ids := torch.full([4], 5, device=DEVICE))
    assert token_ids.tolist() == [5, 5, 5, *sound.token_ids]


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_filters_and_logprobs_do_not_wait_for_the_gpu(byte_checkpoint):
    request = Request("a", seed=0, top_p=0.9, logprobs=3, min_tokens=2, logit_bias={3: 1})
    places = [place_for(job_for(byte_checkpoint, request), n) for n in (0, 2)]
    logits = torch.randn(3, VOCAB_SIZE, device=DEVICE)
    token_ids = logits.argmax(1)
    expected = sample_step(logits, None, places).records
    torch.cuda.set_sync_debug_mode("error")
    try:
        (step := sample_step(logits, None, places)).replace_tokens(token_ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.records.equal(expected)


@pytest.mark.parametrize(
    "fields",
    [
        *({"protocol": 2}, {"resumed": -1}, {"stop_set": [VOCAB_SIZE]}, {"forced": [-1]}),
        *({"bad_word_ids": [[]]}, {"allowed": "not base64!"}, {"code": "x"}, {"settings": []}),
        {"bad_word_ids": [[1]] * 50_000},
        {"forced": [1], "has_grammar": True},
        *({"settings": {name: value}} for name, value in [("temperature", -1), ("seed", 2**70)]),
        *({"settings": {name: value}} for name, value in [("regex", "a"), ("top_p", "x")]),
        {"settings": {"logit_bias": {"999": 1}}},
    ],
)
def test_a_bad_order_is_refused(fields):
    read_order(json.dumps({"protocol": 1, "settings": {}}), VOCAB_SIZE)
    for text in (
        json.dumps({"protocol": 1, "settings": {}} | fields),
        fields,
        "[" * 10**5,
        "\ud800",
    ):
        with pytest.raises(ValueError, match="endstop_sampler is not valid"):
            read_order(text, VOCAB_SIZE)


def test_an_untested_version_is_refused():
    plugins.check_version("vLLM", "0.35.2+cu130", (0, 35))
    for version in ("0.36.0", "0.3.5", "dev"):
        with pytest.raises(SystemExit, match=r"tested on vLLM 0\.35"):
            plugins.check_version("vLLM", version, (0, 35))


def test_it_samples_without_numba_and_is_off_unless_asked_for():
    code = (
        "import sys; sys.modules['numba'] = None\n"
        "from endstop import plugins; plugins.load_in_vllm(); plugins.load_in_sglang()\n"
        "assert 'torch' not in sys.modules\n"
        "import torch; from endstop.sampling import sample\n"
        "print(sample(torch.tensor([[0.0, 9.0]]), {'top_p': 0.5}).token_ids.item())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"
