"""What a server must prove before it serves, alone and in a pool."""

import itertools
import shutil
import threading
from contextlib import ExitStack

import pytest

from endstop import LLM, CheckpointError, EngineError, EngineUnavailableError, Request
from endstop.backends import continuation
from endstop.backends.pool import replica
from tests.backends.test_http import until
from tests.engines.behaviours import script
from tests.support.fake_vllm import RUBBISH, FakeVllm, serving, step_of

PROMPTS = (script(str(number)) for number in itertools.count())
ALONE_AND_POOLED = pytest.mark.parametrize("count", [1, 2])


@pytest.fixture
def connect(probe_checkpoint, monkeypatch):
    monkeypatch.setattr(replica, "SECONDS_BETWEEN_CHECKS", 0.05)
    monkeypatch.setattr(continuation, "_FIRST_PAUSE_SECONDS", 0.001)

    def connect(fakes, **options):
        urls = [stack.enter_context(serving(fake)).url for fake in fakes]
        options = {"engine_logprobs_mode": "raw", "max_retries": 1} | options
        return stack.enter_context(LLM(probe_checkpoint, "vllm", urls, **options))

    with ExitStack() as stack:
        yield connect


def servers(count, release="0.35.0"):
    fakes = [FakeVllm(release) for _ in range(count)]
    for fake in fakes:
        fake.first_version = "default"
    return fakes


def made_by(llm):
    """The weights and labels of a batch that Endstop cuts, so that no engine labels it."""
    cut = {"max_tokens": 4000, "min_tokens": 1, "stop": "--", "logprobs": 0}
    return {
        (step_of(done.logprobs[0]), *(each["version"] for each in done.weight_versions))
        for done in llm.generate(list(itertools.islice(PROMPTS, 6)), **cut)
    }


def wait_until_it_serves(llm, fake):
    before = len(fake.requests)
    assert until(lambda: made_by(llm) and len(fake.requests) > before + 1)


@ALONE_AND_POOLED
@pytest.mark.parametrize("release", ["0.35.0", "0.25.1"])
def test_a_restart_between_batches_is_seen_and_mended(connect, count, release):
    llm = connect(fakes := servers(count, release))
    llm.update_weights("w1")
    fakes[-1].restart()
    assert made_by(llm) == {(1, "1")}
    assert fakes[-1].loads == ["w1", "w1"]


def test_a_restart_behind_a_router_is_seen_though_no_connection_closes(connect):
    [fake] = servers(1, "0.25.1")
    fake.is_routed = True
    llm = connect([fake])
    llm.update_weights("w1")
    assert made_by(llm) == {(1, "1")}
    fake.reset()
    assert made_by(llm) == {(1, "1")}
    assert fake.loads == ["w1", "w1"]


def test_a_failed_load_of_a_folder_that_is_not_here_says_so(connect):
    with pytest.raises(EngineError, match=r"no folder /bad on this machine"):
        connect(servers(1)).update_weights("/bad")


def test_no_label_is_guessed_where_a_restart_cannot_be_told_from_none(connect):
    [fake] = servers(1, "0.25.1")
    fake.tells_boot = False
    llm = connect([fake])
    llm.update_weights("w1")
    assert made_by(llm) == {(1, "1")}
    fake.restart()
    assert made_by(llm) == {(0,)}


def test_what_was_learnt_is_learnt_again_after_a_restart(connect):
    llm = connect(fakes := servers(1))
    request = Request(script("a"), max_tokens=1, logprobs=2)
    [before] = llm.generate(request)
    fakes[0].release = "0.25.1"
    fakes[0].restart()
    assert llm.generate(request)[0].top_logprobs == before.top_logprobs == [{200: -1, 201: -2}]


@ALONE_AND_POOLED
def test_our_folder_is_never_loaded_over_someone_elses_weights(connect, count):
    llm = connect(fakes := servers(count))
    llm.update_weights("w1")
    for fake in fakes:
        fake.version, fake.step, fake.faults = "theirs", 7, [503]
    assert made_by(llm) == {(7,)}
    assert [fake.loads for fake in fakes] == [["w1"]] * count


def test_a_replica_that_lost_someone_elses_weights_is_out_until_it_has_them(connect):
    llm = connect(fakes := servers(2))
    for fake in fakes:
        fake.version, fake.step = "theirs", 7
    assert made_by(llm) == {(7,)}
    fakes[1].restart()
    assert made_by(llm) == {(7,)}
    fakes[1].version, fakes[1].step = "theirs", 7
    wait_until_it_serves(llm, fakes[1])


def test_a_folder_that_was_written_over_is_not_loaded_under_its_old_version(
    connect, probe_folder, tmp_path
):
    llm, folder = connect(fakes := servers(1)), shutil.copytree(probe_folder, tmp_path / "w1")
    llm.update_weights(folder)
    shutil.copyfile(f"{probe_folder}/model.safetensors", folder / "model.safetensors")
    fakes[0].restart()
    [error] = llm.generate(script("a"), return_exceptions=True)
    assert "has changed since" in str(error)
    llm.update_weights(folder)
    assert made_by(llm) == {(1, "2")}


@ALONE_AND_POOLED
def test_an_incomplete_folder_never_reaches_the_engine(connect, count, tmp_path):
    llm = connect(fakes := servers(count))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(CheckpointError, match="adapter"):
        llm.update_weights(tmp_path)
    assert not any(fake.loads or fake.paused for fake in fakes)


@ALONE_AND_POOLED
@pytest.mark.parametrize("updated_before", [False, True])
def test_a_failed_update_leaves_the_old_weights_serving(connect, count, updated_before):
    llm = connect(servers(count))
    if updated_before:
        llm.update_weights("w1")
    with pytest.raises(EngineError, match="no such tensor"):
        llm.update_weights("bad")
    assert made_by(llm) == {(1, "1") if updated_before else (0,)}


@ALONE_AND_POOLED
def test_a_failed_update_that_cannot_be_undone_stops_the_serving_until_the_next(connect, count):
    fakes = servers(count)
    for fake in fakes:
        fake.root, fake.pause = "bad-now", 0.005
    llm = connect(fakes)
    running = llm.stream(script("a"), max_tokens=1000)
    next(running)
    with pytest.raises(EngineError, match="no such tensor"):
        llm.update_weights("bad")
    with pytest.raises(Exception, match="no whole weights"):
        list(running)
    assert "no whole weights" in str(llm.generate(script("a"), return_exceptions=True)[0])
    llm.update_weights("w5", "five")
    assert made_by(llm) == {(5, "five")}


def test_two_models_are_not_pooled_but_two_paths_to_one_are(connect, caplog):
    with pytest.raises(EngineError, match="--served-model-name"):
        connect([FakeVllm(name="org/policy"), FakeVllm(name="org/reward")])
    assert made_by(connect([FakeVllm(name="/a/policy"), FakeVllm(name="/b/policy")]))
    assert "Make sure that this is the model" in caplog.text


def test_a_replica_that_comes_back_with_another_model_is_left_out(connect):
    llm = connect(fakes := servers(2))
    fakes[1].name = fakes[1].root = "another"
    fakes[1].restart()
    assert all(made_by(llm) for _ in range(5))
    assert not fakes[1].requests


@pytest.mark.parametrize("rubbish", [*RUBBISH, 400, 404])
def test_a_replica_that_talks_rubbish_costs_no_request_and_returns_when_it_stops(connect, rubbish):
    llm = connect(fakes := servers(2))
    fakes[0].always, letters = rubbish, "abcdefgh"
    for _ in range(2):
        done = llm.generate(list(map(script, letters)), max_tokens=1)
        assert "".join(each.text for each in done) == letters
    assert sum(len(each["token_ids"]) == 32 for each in fakes[0].requests) <= 4
    fakes[0].always = None
    wait_until_it_serves(llm, fakes[0])


def test_a_bad_request_fails_alone_and_leaves_every_replica_in(connect, caplog):
    llm = connect(servers(2))
    [error] = llm.generate(script("a"), logprobs=50, return_exceptions=True)
    assert (type(error), error.status) == (EngineError, 400)
    assert "is down" not in caplog.text


@ALONE_AND_POOLED
def test_a_paused_engine_is_waited_for_up_to_the_timeout(connect, count, monkeypatch):
    monkeypatch.setattr(replica, "SECONDS_BETWEEN_CHECKS", 2)
    llm = connect(fakes := servers(count), timeout=1.5, max_retries=0)
    for fake in fakes:
        fake.paused = "abort"
    [error] = llm.generate(script("a"), max_tokens=1, return_exceptions=True)
    assert isinstance(error, EngineUnavailableError)
    assert "stayed paused for 1.5 s" in str(error)
    threading.Timer(0.3, setattr, (fakes[-1], "paused", None)).start()
    assert llm.generate(script("a"), max_tokens=1)[0].text == "a"


def test_an_llm_opens_on_a_paused_engine(connect, probe_checkpoint):
    connect(fakes := servers(1))
    fakes[0].paused = "abort"
    with LLM(probe_checkpoint, "vllm", fakes[0].url, timeout=5) as llm:
        llm.update_weights("w1")
        assert llm.generate(script("a"), max_tokens=1)[0].text == "a"
