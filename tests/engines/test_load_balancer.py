"""The nginx config of docs/agents.md, in front of two servers."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks.scripted_server import wait_for
from testbed.install import install
from testbed.launch import free_port, running
from tests.support.dialects import ROUTES, ask, user
from tests.support.speaker import Speaker, on_a_port, turn

PAGE = Path(__file__).parents[2] / "docs/agents.md"


def test_each_session_is_whole_on_one_server(tmp_path, endstop):
    speakers = [Speaker("qwen3", lambda _: turn("A long answer")) for _ in range(2)]
    with ExitStack() as stack:
        urls = [f"http://127.0.0.1:{free_port()}"]
        urls += [stack.enter_context(on_a_port(each)).url for each in speakers]
        config = re.search(r"```nginx\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
        config = re.sub(
            r"127\.0\.0\.1:800(\d)", lambda m: urls[int(m[1])][len("http://") :], config
        )
        (tmp_path / "nginx.conf").write_text(config)
        own = f"daemon off; master_process off; pid {tmp_path}/pid;"
        own += " user root;" if os.geteuid() == 0 else ""  # or it looks for the group "nobody"
        command = [install("nginx") / "bin/nginx", "-c", tmp_path / "nginx.conf", "-g", own]
        wait_for(f"{urls[0]}/ready", stack.enter_context(running(command)))
        client = stack.enter_context(httpx.Client(base_url=urls[0], timeout=10))
        for session in (f"é {number}" for number in range(24)):
            messages = [user("Hi" * 9000)]
            for dialect in ROUTES:
                messages += [
                    ask(client, dialect, messages, session=session, stream=True),
                    user("On"),
                ]
            assert client.post(f"/sessions/{session}/reward", json={"reward": 1}).is_success
        rows = endstop("export", *urls[1:]).records
        for speaker in speakers:
            speaker.held = True
        with client.stream(
            "POST", ROUTES["responses"], json={"input": "Hi", "stream": True}
        ) as reply:
            assert next(reply.iter_lines()) == "event: response.created"  # it is not buffered
    assert [(len(row["turns"]), row["reward"]) for row in rows] == [(3, 1)] * 24
    assert all(len(speaker.said) > 3 for speaker in speakers)
