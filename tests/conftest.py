import pytest
from hypothesis import HealthCheck, settings

from endstop import LLM, Checkpoint
from endstop.diagnose.probe_folder import write_probe
from tests.support import models
from tests.support.served import served

pytest_plugins = ["tests.support.command"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol_checkpoint():
    return Checkpoint.load(models.SMOL, revision=models.SMOL_REVISION)


@pytest.fixture
def pinned_smol(tmp_path, monkeypatch):
    """Works in `tmp_path`, where SmolLM2's hub name is a folder with the pinned revision."""
    link = tmp_path / models.SMOL
    link.parent.mkdir()
    link.symlink_to(models.smol_folder())
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def smol(smol_checkpoint):
    with LLM(smol_checkpoint) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama with one token for each byte."""
    return models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def byte_checkpoint(tiny_folder):
    return Checkpoint.load(tiny_folder)


@pytest.fixture(scope="session")
def llama_style(tmp_path_factory):
    return Checkpoint.load(
        models.save_llama_style_tokenizer(tmp_path_factory.mktemp("llama-style"))
    )


@pytest.fixture(scope="session")
def tiny(byte_checkpoint):
    with LLM(byte_checkpoint) as llm:
        yield llm


@pytest.fixture(scope="session")
def probe_folder(tmp_path_factory):
    return write_probe(tmp_path_factory.mktemp("probe"))


@pytest.fixture(scope="session")
def probe_checkpoint(probe_folder):
    return Checkpoint.load(probe_folder)


@pytest.fixture(scope="session")
def server(probe_folder):
    with served(probe_folder) as running:
        yield running


@pytest.fixture(scope="session")
def eos_zero_folder(tmp_path_factory):
    return models.smol_with_eos_zero(tmp_path_factory.mktemp("eos-zero"))
