"""CPU time a token with 1,000 streams: Endstop's client against the official `openai` client."""

import asyncio
import tempfile
import time
import warnings

import openai

from benchmarks.scripted_server import scripted_server
from endstop import AsyncLLM
from endstop.diagnose.probe_folder import write_probe

STREAMS, TOKENS = 1000, 128
# A client that falls behind gets several tokens in a read, and so looks cheaper for each.
PACES = {"as fast as the server can": 0, "a token every 50 ms": 0.05, "every 400 ms": 0.4}
STOPS = ["</answer>", "\n\n", "Question:", "<|im_start|>"]


async def cpu_microseconds_a_token(name, read_stream):
    await read_stream(2)
    started, cpu_before = time.perf_counter(), time.process_time()
    texts = await asyncio.gather(*(read_stream(TOKENS) for _ in range(STREAMS)))
    cost = (time.process_time() - cpu_before) / (STREAMS * TOKENS) * 1e6
    assert texts == ["a" * TOKENS] * STREAMS
    print(f"  {name}: {cost:.1f} µs a token, done in {time.perf_counter() - started:.1f} s")
    return cost


async def measure(url, probe):
    async with AsyncLLM(probe, "vllm", url) as llm:

        async def ours(count):
            return "".join([d.text async for d in llm.stream([1], max_tokens=count, stop=STOPS)])

        endstop = await cpu_microseconds_a_token("Endstop", ours)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", timeout=600) as client:

        async def theirs(count):
            stream = await client.completions.create(
                model="scripted", prompt=[1], max_tokens=count, stop=STOPS, stream=True
            )
            return "".join([event.choices[0].text async for event in stream])

        official = await cpu_microseconds_a_token(f"openai {openai.__version__}", theirs)
    print(f"  Endstop takes {official / endstop:.1f} times less CPU a token")


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    for pace, seconds in PACES.items():
        print(f"{STREAMS:,} streams, {pace}")
        with tempfile.TemporaryDirectory() as folder, scripted_server(seconds) as url:
            asyncio.run(measure(url, write_probe(folder)))
