"""Programs and files from each release keep working. record.py wrote each release's folder."""

import json
import pickle
import shutil

import pytest
from pyarrow import parquet

from endstop import LLM, SamplingParams
from endstop.contract.params import FIRST_RELEASE_SETTINGS
from tests.released import record
from tests.support.fake_vllm import FakeVllm, serving

RELEASES = sorted(path.parent for path in record.HERE.glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def recorded(release, part):
    return json.loads((release / "interface.json").read_text())[part]


def breaks(old, new):
    """What may stop a call with the `old` parameters. A final * marks a keyword-only one."""
    positional = [each for each in old if "*" not in each]
    moved = [each for each, now in zip(positional, new, strict=False) if each != now]
    lost = [each for each in old if each not in new and each.removesuffix("*") not in new]
    required = [each for each in new if "=" not in each and each[0] != "*" and each not in old]
    return moved + lost + required


def test_breaks_are_noticed():
    assert not breaks(["a", "b=1*"], ["a", "c=2", "b=1*"])
    for new in (["a"], ["b=1", "a"], ["a", "b=2"], ["a", "b=1*"], ["a", "b=1", "c*"]):
        assert breaks(["a", "b=1"], new)


def test_names_and_arguments(release):
    old, new = recorded(release, "names"), record.public_names()
    assert old.keys() - new.keys() == set()
    assert {name: found for name in old if (found := breaks(old[name], new[name]))} == {}


def test_flags_and_routes(release, server):
    for part, new in [("flags", record.flags()), ("routes", record.routes(server))]:
        for name, old in recorded(release, part).items():
            assert set(old) - set(new[name]) == set(), name


def test_new_settings_come_after_extra():
    names = recorded(record.HERE / "0a1e56f", "names")
    assert all(f"endstop.SamplingParams.{name}" in names for name in FIRST_RELEASE_SETTINGS)
    assert SamplingParams(extra={"cache_salt": "a"}).extra == {"cache_salt": "a"}


def test_seeds(release, probe_folder):
    assert record.seeded_results(probe_folder) == recorded(release, "seeds")


def test_a_pickled_completion_resumes(release, probe_checkpoint):
    aborted, whole = pickle.loads((release / "completions.pickle").read_bytes())
    assert whole.params == SamplingParams(**whole.params.given())
    with LLM(probe_checkpoint) as llm:
        resumed = llm.resume(aborted)
    assert resumed.logprobs == pytest.approx(whole.logprobs, abs=1e-4)
    resumed.logprobs, resumed.top_logprobs = whole.logprobs, whole.top_logprobs
    assert resumed == whole


@pytest.mark.parametrize("name", ["output.jsonl", "output.parquet"])
def test_a_job_goes_on(release, endstop, tmp_path, name):
    def rows(path):
        if path.suffix == ".parquet":
            return parquet.read_table(path).to_pylist()
        return list(map(json.loads, path.read_text().splitlines()))

    shutil.copy(release / name, tmp_path)
    with serving(FakeVllm()) as fake:
        done = endstop(*record.job_arguments(release, fake.url, tmp_path / name))
        assert (done.status, len(fake.requests)) == (0, 2), done.err
        endstop(*record.job_arguments(release, fake.url, tmp_path / f"new-{name}"))
    went_on, anew = rows(tmp_path / name), rows(tmp_path / f"new-{name}")
    assert went_on[4:] == anew[4:]
    for old, kept, again in zip(rows(release / name), went_on, anew, strict=False):
        assert old.items() <= again.items()  # a new row may have more columns
        assert kept == dict.fromkeys(kept) | old


def test_a_report_is_a_baseline(release, endstop, probe_folder, tmp_path):
    old = ["--baseline", release / "report.json", "--beside", release / "report.json"]
    done = endstop("check", probe_folder, *old, "--html", tmp_path / "page.html", "--json")
    cases = json.loads((release / "report.json").read_text())["cases"]
    assert done.status == 0
    assert [case for case in cases if case not in json.loads(done.out)["cases"]] == []
