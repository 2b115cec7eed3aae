import pytest

from endstop import Checkpoint, audit_rollouts
from tests.support.planted import Sampler, save_trained


@pytest.fixture(scope="session")
def trained_folder(tmp_path_factory):
    return save_trained(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def sampler(trained_folder):
    return Sampler(trained_folder)


@pytest.fixture(scope="session")
def trained_checkpoint(trained_folder):
    return Checkpoint.load(trained_folder)


@pytest.fixture(scope="session")
def audit(sampler, trained_checkpoint):
    def run(rows, params=None, **options):
        return audit_rollouts(sampler.model, rows, params, checkpoint=trained_checkpoint, **options)

    return run


@pytest.fixture(scope="session")
def sound_rows(sampler):
    """At temperature 1, with raw logprobs."""
    return sampler.sample(0)
