"""A pool under load, while seeded faults strike its replicas and its weights change."""

import asyncio
import itertools
import random
import time
from contextlib import ExitStack

import pytest

from endstop import AsyncLLM, EngineError, Request
from endstop.backends.pool import replica
from endstop.diagnose.probe import PERIOD
from tests.support.fake_vllm import RUBBISH, FakeVllm, serving, step_of

FAULTS = ("restart", "freeze", "pause", "rubbish", "cut")
LENGTH = 60


def strike(fault, fake, draw):
    """Blocks for as long as the fault lasts."""
    if fault == "restart":
        fake.kill()
        time.sleep(draw.uniform(0.4, 0.6))
        fake.revive()
    elif fault == "freeze":
        fake.freeze()
        time.sleep(draw.choice([0.2, 1.3]))  # under and over the health timeout
        fake.thaw()
    elif fault == "pause":
        fake.paused = "abort"
        time.sleep(draw.uniform(0.1, 0.4))
        fake.paused = None if fake.paused == "abort" else fake.paused
    else:
        rubbish = draw.choice([*RUBBISH, 404, 500])
        fake.always = rubbish if fault == "rubbish" else ("cut", draw.randrange(200, 2000))
        time.sleep(draw.uniform(0.2, 0.4))
        fake.always = None


async def roll_out(llm, draw, done, is_over):
    while not is_over.is_set():
        prompt = draw.sample(range(33, 120), PERIOD)  # distinct, so a slip of one shows
        # A stop that only Endstop can match makes it cut the stream, before the engine's labels.
        stop = [bytes(prompt[20:23]).decode(), *"{|}~"] if draw.random() < 0.5 else []
        request = Request(prompt, greedy=True, max_tokens=LENGTH, logprobs=0, stop=stop)
        [completion] = await llm.generate(request)
        parts = [completion]
        while parts[-1].finish_reason == "abort":
            parts.append(await llm.resume(parts[-1]))
        done.append((prompt, 23 if stop else LENGTH, parts[-1]))


async def run(checkpoint, fakes, draw):
    options = {"engine_logprobs_mode": "raw", "health_timeout": 1, "always_stream": True}
    done, is_over, steps = [], asyncio.Event(), itertools.count(1)
    async with AsyncLLM(checkpoint, "vllm", [fake.url for fake in fakes], **options) as llm:

        async def update():
            step = next(steps)
            await llm.update_weights(f"w{step}", str(step))

        await update()
        workers = [roll_out(llm, random.Random(draw.random()), done, is_over) for _ in range(12)]
        load = asyncio.gather(*workers)
        for fault in draw.sample(FAULTS * 2, 2 * len(FAULTS)):
            own = random.Random(draw.random())
            struck = asyncio.create_task(asyncio.to_thread(strike, fault, draw.choice(fakes), own))
            await asyncio.sleep(draw.uniform(0, 0.2))
            # Whoever pauses an engine does not update it through us at the same time.
            if fault != "pause" and draw.random() < 0.7:
                try:
                    await update()
                except EngineError:
                    assert fault in ("restart", "freeze")  # it hit the one replica that was up
            await struck
        is_over.set()
        await load
    return done


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("seed", "release"), [(1, "0.35.0"), (2, "0.25.1")])
def test_no_token_is_lost_or_doubled_and_each_has_its_version(
    probe_checkpoint, monkeypatch, seed, release
):
    monkeypatch.setattr(replica, "SECONDS_BETWEEN_CHECKS", 0.05)
    fakes = [FakeVllm(release) for _ in range(3)]
    with ExitStack() as stack:
        for fake in fakes:
            fake.first_version, fake.pause = "default", 0.003
            stack.enter_context(serving(fake))
        done = asyncio.run(run(probe_checkpoint, fakes, random.Random(seed)))

    for prompt, length, completion in done:
        assert completion.token_ids == (prompt * 2)[:length]
        positions = [int(-logprob) for logprob in completion.logprobs]
        assert positions == list(range(PERIOD + 1, PERIOD + 1 + length))
        ranges = completion.weight_versions
        labels = [each["version"] for each in ranges for _ in range(each["start"], each["end"])]
        assert labels == [str(step_of(logprob)) for logprob in completion.logprobs]
    assert any(len(completion.weight_versions) > 1 for *_, completion in done)
    assert any(len(each["token_ids"]) > PERIOD for fake in fakes for each in fake.requests)
