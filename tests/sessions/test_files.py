"""The file of sessions: after `kill -9`, on a full disk, and through `endstop export`."""

import json
import random
import resource
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from pyarrow import parquet

from endstop.server.app import Limits
from endstop.sessions.database import StorageError
from endstop.sessions.store import SessionStore
from tests.support.dialects import ROUTES, ask, body_of, events_in, messages_in, user
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.served import served
from tests.support.speaker import Speaker, eventually, on_a_port, turn

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ChatWarning")


class Agent:
    """It keeps each reply whose end it saw, and sends again what got none."""

    def __init__(self, name):
        self.name, self.random = name, random.Random(name)
        self.messages, self.answered, self.request, self.failure = [user("Hi")], [], None, None

    def talk(self, url):
        """Until a request fails."""
        with httpx.Client(base_url=f"{url}/sessions/{self.name}") as client:
            while self._take_a_turn(client):
                pass

    def _take_a_turn(self, client):
        headers = {"x-stainless-retry-count": "1"} if self.request else {}
        dialect, stream = self.request = self.request or (
            self.random.choice(list(ROUTES)),
            self.random.choice([True, False]),
        )
        body, text = body_of(dialect, self.messages, max_tokens=3, stream=stream), ""
        try:
            with client.stream("POST", ROUTES[dialect], json=body, headers=headers) as reply:
                for line in reply.iter_lines():
                    text += line + "\n"
        except httpx.TransportError:
            pass
        # A reply counts from the event that says why it ended, whatever came after that.
        if '"finish_reason":"length"' not in text:
            self.failure = text
            return False
        first = events_in(text)[0] if stream else json.loads(text)
        self.answered.append((first.get("message") or first.get("response") or first)["id"])
        text += 'data: {"type": "message_stop"}' * (stream and dialect == "messages")
        self.messages += [messages_in(dialect, text)[0], user("On")]
        self.request = None
        return len(self.messages) < 200


def check_nothing_is_lost(server, agents):
    for agent in agents:
        status, session = server.send(f"/sessions/{agent.name}")
        [trajectory] = (
            session["trajectories"] or [{"turns": []}] if status == 200 else [{"turns": []}]
        )
        stored = [each["response_id"] for each in trajectory["turns"]]
        assert agent.answered in (stored, stored[:-1])  # one may be stored and not yet answered


def in_front_of(fake, folder, path):
    flags = ["--backend=vllm", f"--url={fake.url}", f"--sessions={path}"]
    return served(folder, *flags, without_torch=True)


def test_kill_9_loses_no_answered_turn_and_the_server_goes_on(probe_folder, tmp_path):
    agents, moments = [Agent(f"a{number}") for number in range(8)], random.Random(0)
    with serving(FakeVllm()) as fake, ThreadPoolExecutor(len(agents)) as pool:
        for life in range(5):
            with in_front_of(fake, probe_folder, tmp_path / "s.db") as server:
                check_nothing_is_lost(server, agents)
                if life == 4:
                    break
                before = len(agents[0].answered)
                talks = [pool.submit(agent.talk, server.url) for agent in agents]
                eventually(lambda before=before: len(agents[0].answered) > before)
                time.sleep(moments.uniform(0, 0.3))
                server.process.kill()
                for talk in talks:
                    talk.result()
    assert len(agents[0].answered) >= 4


def test_a_full_disk_fails_calls_and_loses_no_answered_turn(probe_folder, tmp_path):
    """A limit on the size of files stands for the disk."""
    agents, unlimited = [Agent(f"a{number}") for number in range(6)], resource.RLIM_INFINITY
    with serving(FakeVllm()) as fake, ThreadPoolExecutor(len(agents)) as pool:
        with in_front_of(fake, probe_folder, tmp_path / "s.db") as server:
            for limit in (1 << 20, 2 << 20):  # and then there is room again
                before = sum(len(agent.answered) for agent in agents)
                resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (limit, unlimited))
                list(pool.map(lambda agent: agent.talk(server.url), agents))
                assert all("free space" in agent.failure for agent in agents)
                assert sum(len(agent.answered) for agent in agents) > before
                check_nothing_is_lost(server, agents)
            server.process.kill()
        with in_front_of(fake, probe_folder, tmp_path / "s.db") as server:
            check_nothing_is_lost(server, agents)


def test_a_file_that_is_not_ours_is_refused_and_left_alone(tmp_path):
    SessionStore(ours := tmp_path / "ours.db", [b"a"]).close()
    with pytest.raises(StorageError, match="another tokenizer"):
        SessionStore(ours, [b"b"])
    with sqlite3.connect(ours) as database:
        database.execute("PRAGMA user_version = 2")
    with sqlite3.connect(other := tmp_path / "other.db") as database:
        database.execute("CREATE TABLE mine (a)")
    (text := tmp_path / "text").write_text("Notes\n" * 100)
    for path, cause in [(ours, "version 2"), (other, "not a file of"), (text, "not a database")]:
        before = path.read_bytes()
        with pytest.raises(StorageError, match=cause):
            SessionStore(path, [b"a"])
        assert path.read_bytes() == before
    with pytest.raises(StorageError, match="Check the path"):
        SessionStore(tmp_path / "no/such/folder.db", [b"a"])


def test_export_from_a_file_and_from_a_server(endstop, tmp_path):
    speaker, path = Speaker("qwen3", lambda _: turn("One", "hm")), tmp_path / "s #1?.db"
    store = SessionStore(path, speaker.checkpoint.token_bytes)
    with on_a_port(speaker, Limits(admin_key="sesame"), store) as server:
        admin = {"Authorization": "Bearer sesame"}
        with httpx.Client(base_url=server.url, headers=admin) as client:
            ask(client, "chat", [user("Hi")], session="a", n=2, seed=2**64 - 1, stop="ne")
            ask(client, "messages", [user("Hi")], session="é %3F%23%25")
            client.post("/sessions/a/reward", json={"reward": 1})
            first, second = client.get("/sessions/a").json()["trajectories"]
        rows = endstop("export", path).records
        assert endstop("export", server.url, "--admin-key", "sesame").records == rows
        assert "--admin-key" in endstop("export", server.url).err
    head = {"format_version": 1, "session_id": "a", "reward": 1.0}
    assert rows[:2] == [head | {"trajectory": 0} | first, head | {"trajectory": 1} | second]
    assert (rows[2]["session_id"], rows[2]["reward"]) == ("é ?#%", None)
    assert endstop("export", path, "--session", "a").records == rows[:2]

    output = tmp_path / "out.PARQUET"
    assert endstop("export", path, "-o", output).status == 0
    for row, expected in zip(parquet.read_table(output).to_pylist(), rows, strict=True):
        [found], [wanted] = row.pop("turns"), expected.pop("turns")
        assert row == expected | {"kept_sets": None, "routed_experts": None}
        assert json.loads(found["settings"]) == wanted["settings"]
        assert (found["stop_reason"] or found["stop_token_id"]) == wanted["stop_reason"]
        assert found["seed"] in (wanted["seed"], -1)

    for arguments, cause in [
        ([path, "-o", output], "--overwrite"),
        ([path, "-o", path, "--overwrite"], "the sessions themselves"),
        ([path, "-o", output, "--overwrite", "--session", "b"], "no session 'b'"),
        ([tmp_path / "none.db"], "no file"),
        ([output], "not a database"),
        ([path, "-o", tmp_path / "a.jsonl.gz"], "does not write .gz"),
        ([path, "-o", tmp_path / "no/a.jsonl"], "no folder"),
    ]:
        done = endstop("export", *arguments)
        assert (done.status, cause in done.err) == (2, True), done.err
    assert parquet.read_table(output).num_rows == 3
