import json
import random
import resource
import shutil
import subprocess
import sys
import time

import pytest
from pyarrow import parquet

from tests.cli.test_generate import write_rows
from tests.engines.behaviours import script
from tests.support import models
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.served import WITHOUT_TORCH

ROWS = [
    {"prompt": f"row {n}", "n": 1 + n % 3, "gold": [n] if n % 2 else "x", "stop": "e"}
    for n in range(9)
]


@pytest.fixture
def job(endstop, tiny_folder, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", *ROWS)
    flags = ["--input", source, "--seed", 1, "--max-tokens", 40, "--logprobs", 1, "--output"]
    return lambda output, *others: endstop("generate", tiny_folder, *flags, output, *others)


def sampled(path):
    records = map(json.loads, path.read_text().splitlines())
    return [(each["id"], each["index"], each["token_ids"]) for each in records]


def test_a_file_cut_anywhere_is_completed(job, tmp_path):
    output = tmp_path / "out.jsonl"
    job(output)
    whole, expected = output.read_bytes(), sampled(output)
    ends = [i + 1 for i, byte in enumerate(whole) if byte == 10]
    for cut in [
        0,
        3,
        ends[1],
        ends[2] + 2,
        len(whole) - 1,
        *random.Random(0).sample(range(len(whole)), 5),
    ]:
        output.write_bytes(whole[:cut])
        assert (job(output).status, sampled(output)) == (0, expected)
    assert "9 by an earlier run" in job(output).err


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_mended_row_goes_into_its_place_and_other_settings_are_refused(job, tmp_path, name):
    job(tmp_path / "whole.jsonl")
    output = tmp_path / name
    write_rows(tmp_path / "in.jsonl", *ROWS[:4], "{broken", *ROWS[5:])
    assert job(output).status == 1
    write_rows(tmp_path / "in.jsonl", *ROWS)
    assert "8 by an earlier run" in job(output).err
    before = output.read_bytes()
    refusal = f"{name} exists, and its row 0 came from other settings."
    assert refusal in "".join(job(output, "--top-k", 5).err.splitlines())
    write_rows(tmp_path / "in.jsonl", *reversed(ROWS))
    assert (job(output).status, output.read_bytes()) == (2, before)
    if name.endswith("parquet"):
        rows = parquet.read_table(output).to_pylist()
        assert [(r["id"], r["index"], r["token_ids"]) for r in rows] == sampled(
            tmp_path / "whole.jsonl"
        )
        assert {r["stop_reason"] for r in rows} >= {"e", None}
    else:
        assert sampled(output) == sampled(tmp_path / "whole.jsonl")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", name, "whole.jsonl"]


def test_a_model_is_known_by_its_files_and_not_by_its_path(endstop, tiny_folder, tmp_path):
    source, moved = write_rows(tmp_path / "in.jsonl", {"prompt": "a"}), tmp_path / "latest"
    flags = ["--input", source, "--output", tmp_path / "out.jsonl", "--max-tokens", 1]
    endstop("generate", tiny_folder, *flags)
    shutil.copytree(tiny_folder, moved)
    assert "1 by an earlier run" in endstop("generate", f"{moved}/", *flags).err
    models.save_tiny(moved, "llama", seed=1)
    assert "came from another model" in endstop("generate", moved, *flags).err
    write_rows(source, {"prompt": "b"})
    assert "came from another input row" in endstop("generate", tiny_folder, *flags).err


def test_a_bad_flag_is_one_error_and_a_bad_row_costs_only_itself(endstop, tiny_folder, tmp_path):
    source = write_rows(
        tmp_path / "in.jsonl", {"prompt": "a", "regex": "("}, *[{"prompt": "a"}] * 5
    )
    command = ["generate", tiny_folder, "--input", source, "--max-tokens", 1]
    assert ((done := endstop(*command)).status, len(done.records)) == (1, 5)
    done = endstop(*command, "--regex", "[0-9")
    assert (done.status, done.err.count("cannot be compiled")) == (2, 2)


def test_each_url_flag_adds_a_replica(endstop, probe_folder, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", *({"prompt_token_ids": script(c)} for c in "abcd"))
    with serving(FakeVllm()) as one, serving(FakeVllm()) as other:
        flags = ["--backend=vllm", "--url", one.url, "--url", other.url, "--max-tokens", 1]
        assert endstop("generate", probe_folder, "--input", source, *flags).status == 0
    assert len(one.requests) == len(other.requests) == 2


def test_kill_9_and_a_full_disk(probe_folder, tmp_path):
    rows = [{"prompt_token_ids": script(str(n)), "max_tokens": 4, "n": 2} for n in range(400)]
    source, output, rng = (
        write_rows(tmp_path / "in.jsonl", *rows),
        tmp_path / "out.jsonl",
        random.Random(0),
    )
    with serving(FakeVllm()) as fake:
        fake.pause = 0.002
        command = [
            sys.executable,
            "-B",
            "-c",
            WITHOUT_TORCH,
            "generate",
            probe_folder,
            "--backend=vllm",
            "--url",
            fake.url,
        ]
        command += ["--input", source, "--output", output, "--option", "max_concurrency=4"]

        def no_room():
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_001, 30_001))

        full = subprocess.run(command, preexec_fn=no_room, capture_output=True, text=True)
        assert (full.returncode, "Run the same command again" in full.stderr) == (2, True)
        for _ in range(3):
            enough = output.stat().st_size + rng.randrange(5_000, 60_000)
            with subprocess.Popen(command) as process:
                while output.stat().st_size < enough and process.poll() is None:
                    time.sleep(0.001)
                process.kill()
            assert process.returncode == -9
        subprocess.run(command, check=True)
    assert sampled(output) == [(n, i, script(str(n))[:4]) for n in range(400) for i in range(2)]
