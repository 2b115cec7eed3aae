import asyncio

import pytest

from endstop import LLM, AsyncLLM, EngineError, GenerationError, RefusedError
from endstop.contract.sample import Chunk
from endstop.contract.support import Support, Verdict
from tests.support.scripted import ScriptedBackend

SCRIPT = "a界 END and much more".encode()


def generate(checkpoint, backend, **settings):
    with LLM(checkpoint, backend) as llm:
        return llm.generate("x", stop="END", logprobs=0, return_exceptions=True, **settings)[0]


@pytest.mark.parametrize("step", [1, 3, 100])
@pytest.mark.parametrize("quits_after", [None, 1, 6])
def test_an_engine_that_runs_on_is_cut_and_one_that_quits_is_resumed(
    byte_checkpoint, step, quits_after
):
    backend = ScriptedBackend(SCRIPT, step, quits_after)
    completion = generate(byte_checkpoint, backend)
    assert (completion.text, completion.token_ids) == ("a界 ", list(SCRIPT[:8]))
    assert completion.logprobs == [-1, -2, -3, -4, -5, -6, -7, -8]
    assert backend.running == 0
    assert backend.emitted < 8 + step


def test_a_resume_elsewhere_draws_fresh_noise_and_drops_the_seed(byte_checkpoint):
    backend = ScriptedBackend(SCRIPT, quits_after=3)
    assert generate(byte_checkpoint, backend, seed=1).seed is None
    assert len(set(backend.seeds)) == 3
    assert generate(byte_checkpoint, ScriptedBackend(SCRIPT), seed=1).seed is not None


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (Chunk([97, 98], [-1.0]), "1 logprobs for 2 ids"),
        (Chunk([9999], [-1.0]), "another model"),
        (Chunk([]), "without giving a token"),
        (OSError("no route"), "no route"),
    ],
)
def test_a_failure_is_an_error_and_never_an_empty_completion(byte_checkpoint, outcome, message):
    class Broken(ScriptedBackend):
        async def generate(self, job):
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome

    error = generate(byte_checkpoint, Broken([]))
    assert isinstance(error, EngineError)
    assert message in str(error)


def test_a_refusal_comes_before_any_token(byte_checkpoint):
    verdict = Verdict("min_p", Support.REFUSED, "it has none", "use top_p")
    backend = ScriptedBackend(SCRIPT, verdicts=[verdict])
    error = generate(byte_checkpoint, backend)
    assert isinstance(error, RefusedError)
    assert str(error) == "The scripted backend refuses min_p: it has none. Use top_p."
    assert backend.emitted == 0


def test_an_abort_releases_held_text_and_a_resume_finishes_the_half_matched_stop(byte_checkpoint):
    backend = ScriptedBackend(SCRIPT, hangs_at=7)
    with LLM(byte_checkpoint, backend, params={"stop": "END", "logprobs": 0}) as llm:
        stream = llm.stream("x")
        before = [next(stream) for _ in range(7)]
        stream.abort()
        [last] = stream
        assert ("".join(delta.text for delta in before), last.text) == ("a界 ", "EN")
        assert (last.completion.finish_reason, last.completion.text) == ("abort", "a界 EN")
        resumed = llm.resume(last.completion)
    assert resumed == generate(byte_checkpoint, ScriptedBackend(SCRIPT))


@pytest.mark.parametrize("how", ["cancel", "drop", "abort", "close"])
def test_every_way_of_leaving_aborts_the_engine(byte_checkpoint, how):
    backend = ScriptedBackend(SCRIPT, hangs_at=2)

    async def scenario():
        llm = AsyncLLM(byte_checkpoint, backend)
        if how == "drop":
            async for _ in llm.stream("x"):
                break
        else:
            call = asyncio.create_task(llm.generate("x"))
            while backend.emitted < 2:
                await asyncio.sleep(0)
            if how == "cancel":
                call.cancel()
            else:
                await getattr(llm, how)()
                [completion] = await call
                assert (completion.finish_reason, completion.token_ids) == ("abort", [97, 0xE7])
        await asyncio.sleep(0.05)
        return backend.running

    assert asyncio.run(scenario()) == 0


def test_a_stream_finishes_the_other_samples_before_it_raises(byte_checkpoint):
    with LLM(byte_checkpoint, ScriptedBackend(SCRIPT)) as llm:
        stream, deltas = llm.stream(["", "x"], stop="END"), []
        with pytest.raises(ValueError, match="empty"):
            deltas.extend(stream)
        assert deltas[-1].completion.text == "a界 "
        with pytest.raises(GenerationError):
            llm.generate(["", "x"], stop="END")


def test_an_abort_while_the_engine_winds_up_keeps_the_last_delta(byte_checkpoint):
    class SlowToClose(ScriptedBackend):
        async def generate(self, job):
            try:
                yield Chunk(self.script)
            finally:
                self.is_closing.set()
                await asyncio.sleep(3600)

    async def main():
        backend = SlowToClose(SCRIPT)
        backend.is_closing = asyncio.Event()
        async with AsyncLLM(byte_checkpoint, backend) as llm:
            first = asyncio.ensure_future(anext(stream := llm.stream("x", stop="END")))
            await backend.is_closing.wait()
            stream.abort()
            return await first

    last = asyncio.run(main())
    assert (last.text, last.token_ids) == ("a界 ", list(SCRIPT[:8]))
    assert last.completion.finish_reason == "stop"


@pytest.mark.parametrize("how", ["abort", "close"])
def test_an_abort_reaches_a_call_that_waits_for_the_backend_to_start(byte_checkpoint, how):
    async def main():
        may_start, backend = asyncio.Event(), ScriptedBackend(SCRIPT)
        backend.start = may_start.wait
        llm = AsyncLLM(byte_checkpoint, backend)
        call = asyncio.create_task(llm.generate("x", stop="END"))
        await asyncio.sleep(0)
        await getattr(llm, how)()
        may_start.set()
        return (await call)[0].finish_reason, backend.emitted

    assert asyncio.run(main()) == ("abort", 0)
