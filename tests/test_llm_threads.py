"""An LLM among other threads and processes: callbacks, forks, and large calls beside small ones."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import Future, wait

import pytest

from endstop import LLM, AsyncLLM, Checkpoint, EngineError, Request
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.scripted import ScriptedBackend


class Gated(ScriptedBackend):
    """Holds each request until `gate` is set, so that a callback is added before it ends."""

    def __init__(self):
        super().__init__(b"ab")
        self.gate = threading.Event()

    async def review(self, job):
        await asyncio.to_thread(self.gate.wait, 30)
        return ()


@pytest.mark.parametrize(
    "use",
    [
        lambda llm: llm.generate("b")[0].text,
        lambda llm: llm.submit("b").result()[0].text,
        lambda llm: "".join(delta.text for delta in llm.stream("b")),
        lambda llm: llm.abort() or llm.close() or "ab",
    ],
)
def test_a_callback_may_use_the_llm(byte_checkpoint, use):
    llm, used = LLM(byte_checkpoint, Gated(), params={"max_tokens": 2}), Future()
    first = llm.submit("a")
    first.add_done_callback(lambda _: 1 / 0)
    first.add_done_callback(lambda done: used.set_result(done.result()[0].text + use(llm)))
    llm.backend.gate.set()
    assert used.result(30) == "abab"
    llm.close()


def test_a_slow_callback_holds_up_no_call_and_close_waits_for_it(byte_checkpoint):
    go_on, ended = threading.Event(), []
    with LLM(byte_checkpoint, Gated(), params={"max_tokens": 2}) as llm:
        first, dropped = llm.submit("a"), llm.submit("a")
        first.add_done_callback(lambda _: ended.append(go_on.wait(30)))
        assert dropped.cancel()
        llm.backend.gate.set()
        assert not wait([first, dropped], 30).not_done
        assert (llm.generate("b")[0].text, ended) == ("ab", [])
        go_on.set()
    assert ended == [True]


def test_waiting_on_the_llms_own_thread_is_an_error(byte_checkpoint):
    backend = ScriptedBackend(b"ab")
    with LLM(byte_checkpoint, backend) as llm:
        backend.review = lambda job: llm.generate("a")
        with pytest.raises(EngineError, match="its own thread"):
            raise llm.generate("a", return_exceptions=True)[0]


@pytest.mark.parametrize(
    "large",
    [
        Request("a" * 5000),
        Request([{"role": "user", "content": "a" * 50}] * 100),
        Request("a", bad_words=[f"word{number}" for number in range(600)]),
    ],
)
def test_a_small_call_ends_while_a_large_one_is_prepared(byte_checkpoint, monkeypatch, large):
    small_is_done, waits, render = threading.Event(), [], Checkpoint.render

    def held(checkpoint, request, *others):
        if request is large:
            waits.append(small_is_done.wait(10))
        return render(checkpoint, request, *others)

    async def scenario():
        backend = ScriptedBackend(b"ab")
        backend.context_length = 10_000
        llm = AsyncLLM(byte_checkpoint, backend, params={"max_tokens": 2})
        first = asyncio.ensure_future(llm.generate(large))
        await asyncio.sleep(0)
        done = await llm.generate("a")
        small_is_done.set()
        return [each.text for each in done + await first]

    monkeypatch.setattr(Checkpoint, "render", held)
    assert (asyncio.run(scenario()), waits) == (["ab", "ab"], [True])


@pytest.mark.parametrize("end", ["abort", "cancel"])
def test_many_samples_start_in_turns_and_can_be_ended_meanwhile(byte_checkpoint, end):
    async def scenario():
        backend = ScriptedBackend(b"ab", hangs_at=1)
        llm = AsyncLLM(byte_checkpoint, backend)
        call = asyncio.ensure_future(llm.generate(["a"] * 8, n=64))
        while not backend.running:
            await asyncio.sleep(0)
        assert backend.running < 128
        if end == "abort":
            await llm.abort()
            assert [each.finish_reason for each in await call] == ["abort"] * 512
        else:
            call.cancel()
            await asyncio.wait([call])
            await asyncio.sleep(0.01)
        assert backend.running == 0

    asyncio.run(scenario())


FORKS = """
import asyncio, json, os, signal, sys
import torch
from endstop import LLM, AsyncLLM, Checkpoint

def in_child(**uses):
    if pid := os.fork():
        # Any other end will do: torch alone can crash as a child that has made a thread exits.
        assert os.waitpid(pid, 0)[1] != signal.SIGALRM
        return
    signal.alarm(200)
    for name, use in uses.items():
        try:
            print(json.dumps([name, use()]), flush=True)
        except Exception as error:
            print(json.dumps([name, str(error)]), flush=True)
    sys.exit()  # which runs the finalizers

def count(llm):
    return len(llm.generate("a" * 50, max_tokens=2, ignore_eos=True)[0].token_ids)

probe, tiny, url = Checkpoint.load(sys.argv[1]), Checkpoint.load(sys.argv[2]), sys.argv[3]
served, pool = LLM(probe, "vllm", url), LLM(probe, "vllm", [url, url + "/"])
unused, awaited = LLM(probe, "vllm", url), AsyncLLM(probe, "vllm", url)
asyncio.run(awaited.start())
slow = {"prompts": json.loads(sys.argv[4]), "max_tokens": 4000}
stream, future = served.stream(**slow), served.submit(**slow)
next(stream), next(unused_stream := unused.stream(**slow))
torch.set_num_threads(2)
torch.ones(1 << 20).exp()
in_child(
    served=lambda: count(served),
    pool=lambda: count(pool),
    awaited=lambda: len(asyncio.run(awaited.generate("a" * 50, max_tokens=1))),
    stream=lambda: next(stream),
    future=future.result,
    after_torch=lambda: count(LLM(tiny)),
)
served.abort()
for _ in zip(range(20), unused_stream):  # the child's exit has left our connections alone
    pass
local = LLM(tiny)
in_child(local=lambda: count(local), closed=local.close, new_local=lambda: count(LLM(tiny)))
print(json.dumps(["parent", [count(served), count(local)]]))
"""


def test_after_a_fork_an_llm_works_or_says_why_not(probe_folder, tiny_folder):
    with serving(FakeVllm()) as fake:
        fake.pause = 0.02
        arguments = probe_folder, tiny_folder, fake.url, json.dumps(script("a"))
        command = [sys.executable, "-c", FORKS, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    seen = dict(map(json.loads, done.stdout.splitlines()))
    assert [seen[name] for name in ("served", "pool", "after_torch", "awaited")] == [2, 2, 2, 1]
    assert seen["stream"] == seen["future"]
    assert "parent process" in seen["stream"]
    assert "spawn" in seen["local"]
    assert seen["new_local"] == 2 or "spawn" in seen["new_local"]  # by Numba's threading layer
    assert (seen["closed"], seen["parent"]) == (None, [2, 2])
