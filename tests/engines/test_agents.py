"""Real agent frameworks on a scripted model, and a real model's sessions against transformers."""

import json
import subprocess
from pathlib import Path

import pytest

from endstop.server.app import Limits
from testbed.install import install
from testbed.launch import serve
from tests.support.models import smol_folder
from tests.support.rescoring import check_an_editing_agent
from tests.support.served import served
from tests.support.speaker import Speaker, on_a_port, weather_agent

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")


def test_each_framework_finishes_a_tool_loop_as_one_trajectory(capsys):
    script = Path(__file__).with_name("agent_frameworks.py")
    limits = Limits("sesame", has_access_log=True)
    with on_a_port(speaker := Speaker("qwen3", weather_agent), limits) as server:
        command = [install("agents") / "bin/python", script, server.url, "sesame"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-4000:]
        told = json.loads(done.stdout.splitlines()[-1])
        log = [json.loads(line) for line in capsys.readouterr().err.splitlines() if line[:1] == "{"]
        assert len(told["loops"]) == 16
        for session, answer in told["loops"].items():
            assert answer == "It is 21 degrees and 17 degrees.", session
            _, recorded = server.send(f"/sessions/{session}", headers={"x-api-key": "sesame"})
            # inspect-ai first says hello, to find out whether it may ask for summaries.
            expected = [1, 3] if session.startswith("inspect_ai-responses") else [3]
            assert [len(each["turns"]) for each in recorded["trajectories"]] == expected, session
            routes = {line["route"] for line in log if line.get("session") == session}
            assert {session.split("-")[1] in each for each in routes} == {True}, routes
    streamed = [
        s for s, text in zip(speaker.streamed, speaker.prompts, strict=True) if "Köln" in text
    ]
    assert streamed == [stream for _ in range(8) for stream in (False, True) for _ in range(3)]
    assert list(told["too_long"].values()) == [["ContextWindowExceededError", "model_length"]] * 3


def test_transformers_gives_the_logprobs_recorded_in_front_of_vllm(endstop, tmp_path):
    folder, path = smol_folder(), tmp_path / "sessions.db"
    with (
        serve("vllm", folder, log=tmp_path / "log") as url,
        served(folder, "--backend=vllm", f"--url={url}", f"--sessions={path}") as server,
    ):
        check_an_editing_agent(server.url, lambda: endstop("export", path).records)
