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
PACES = {"as fast as the server can": 0, "a token every 50 ms": 0.05}
STOPS = ["</answer>", "\n\n", "Question:", "<|im_start|>"]


async def cpu_microseconds_a_token(read_stream):
    await read_stream()
    started = time.process_time()
    texts = await asyncio.gather(*(read_stream() for _ in range(STREAMS)))
    assert texts == ["a" * TOKENS] * STREAMS
    return (time.process_time() - started) / (STREAMS * TOKENS) * 1e6


async def measure(url, probe):
    async with AsyncLLM(probe, "vllm", url) as llm:

        async def ours():
            return "".join([d.text async for d in llm.stream([1], max_tokens=TOKENS, stop=STOPS)])

        endstop = await cpu_microseconds_a_token(ours)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", timeout=600) as client:

        async def theirs():
            stream = await client.completions.create(
                model="scripted", prompt=[1], max_tokens=TOKENS, stop=STOPS, stream=True
            )
            return "".join([event.choices[0].text async for event in stream])

        official = await cpu_microseconds_a_token(theirs)
    print(f"Endstop {endstop:.1f} µs a token; openai {openai.__version__} {official:.1f} µs")
    print(f"Endstop takes {official / endstop:.1f} times less CPU a token")


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    for pace, seconds in PACES.items():
        print(f"{STREAMS:,} streams, {pace}")
        with tempfile.TemporaryDirectory() as folder, scripted_server(seconds) as url:
            asyncio.run(measure(url, write_probe(folder)))
