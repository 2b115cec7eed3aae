from pathlib import Path

import pytest

from testbed import launch


@pytest.mark.parametrize(
    ("engine", "check"),
    [
        ("vllm", "vllm"),
        ("sglang", "sglang"),
        ("sglang", "sglang_started_by_endstop"),
        ("vllm", "vllm_with_the_plugin"),
        ("sglang", "sglang_with_the_plugin"),
        ("trtllm", "trtllm"),
        ("megatron", "megatron"),
        ("megatron-0.19", "megatron"),
    ],
)
def test_in_process(engine, check, probe_folder, tmp_path):
    command = [
        launch.python_of(engine),
        Path(__file__).with_name("in_process.py"),
        check,
        probe_folder,
    ]
    log, variables = tmp_path / "log", launch.environment(engine, tmp_path)
    with log.open("w") as output, launch.running(command, variables, output) as process:
        process.wait(900)
    assert "All checks passed." in log.read_text(), log.read_text()[-6000:]
