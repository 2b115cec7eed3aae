import numpy as np
import pytest

from endstop import LLM
from endstop.diagnose.distributions import DISTRIBUTIONS
from endstop.diagnose.probe import Probe
from endstop.diagnose.suite import run_suite
from tests.engines.behaviours import crowded_differences
from tests.engines.declared import surprises
from tests.support import models


def test_the_embedded_engine_passes_with_no_exception(probe_checkpoint):
    with LLM(probe_checkpoint) as llm:
        assert surprises(run_suite(llm), set()) == []
        assert crowded_differences(llm) == []


def test_the_probes_weights_do_what_it_says(probe_folder, probe_checkpoint):
    probe, model = Probe(probe_checkpoint), models.plain_model(probe_folder)
    token_ids = [*np.random.default_rng(0).integers(0, 512, 600).tolist(), probe.die, *[1] * 40]
    rows = models.plain_logprobs(model, token_ids).numpy()
    for end in range(32, len(token_ids)):
        logits = probe.logits(token_ids[:end])
        assert rows[end - 1] == pytest.approx(logits - np.logaddexp.reduce(logits), abs=0.02)


@pytest.mark.parametrize("case", DISTRIBUTIONS, ids=lambda case: case.name)
def test_a_distribution_fits_its_own_draws_and_not_a_wider_filters(case):
    rng = np.random.default_rng(0)
    assert all(case.fits(rng.choice(5, 512, p=case.chances).tolist()) for _ in range(200))
    assert not case.fits(rng.choice(5, 512).tolist())
