"""SmolLM2-135M on the embedded engine, against llama.cpp and transformers.

Usage: python -m benchmarks.engine [stream rollouts long drafts scaling start] [--no-peers]
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.limits import matrix_rate, memory_bandwidth
from benchmarks.llamacpp import LlamaCpp
from benchmarks.timing import median_seconds, resident_mebibytes, seconds_of
from endstop import LLM, Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"temperature": 0.7, "top_p": 0.9}
CHECKPOINT = Checkpoint.load(MODEL)
PROSE = CHECKPOINT.encode(" ".join(Path("LICENSE").read_text(encoding="utf-8").split()))


class Work(NamedTuple):
    prompts: int
    prompt_tokens: int
    n: int
    new_tokens: int


def fresh_prompts(count, tokens):
    """Different each time, so that no engine finds an earlier run in its prefix cache."""
    starts = random.sample(range(len(PROSE) - tokens), count)
    return [[random.randrange(100, 40_000), *PROSE[at : at + tokens - 1]] for at in starts]


def run_endstop(llm, work):
    prompts, count = fresh_prompts(work.prompts, work.prompt_tokens), work.new_tokens
    done = llm.generate(
        prompts, n=work.n, max_tokens=count, ignore_eos=True, logprobs=0, **SAMPLING
    )
    assert [len(each.logprobs) for each in done] == [count] * (work.prompts * work.n)


def run_transformers(model, work):
    token_ids = torch.tensor(fresh_prompts(work.prompts, work.prompt_tokens))
    output = model.generate(
        token_ids,
        attention_mask=torch.ones_like(token_ids),
        **{"do_sample": True, "top_k": 0, "num_return_sequences": work.n, **SAMPLING},
        min_new_tokens=work.new_tokens,
        max_new_tokens=work.new_tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    scores = model.compute_transition_scores(output.sequences, output.logits, normalize_logits=True)
    assert scores.shape == (work.prompts * work.n, work.new_tokens)


def compare(work, target, rounds, with_transformers=True):
    """Each engine's median, over rounds in which they take turns."""
    print(f"\n{work}")
    with LLM(CHECKPOINT) as llm, tempfile.TemporaryDirectory() as scratch:
        run_endstop(llm, work._replace(new_tokens=2))
        timers = {"Endstop": partial(seconds_of, partial(run_endstop, llm, work))}
        if "--no-peers" not in sys.argv:
            folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
            peer = LlamaCpp(folder, Path(scratch))
            best = peer.best_settings(work)
            for settings in (best, best._replace(weights="Q8_0")):
                timers[f"llama.cpp {settings}"] = partial(peer.seconds, settings, work)
            if with_transformers:
                model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
                timers["transformers"] = partial(seconds_of, partial(run_transformers, model, work))
        times = zip(*([timer() for timer in timers.values()] for _ in range(rounds)), strict=True)
        times = dict(zip(timers, times, strict=True))
    ours, tokens = statistics.median(times["Endstop"]), work.prompts * work.n * work.new_tokens
    for number, (name, own) in enumerate(times.items()):
        middle, aim = statistics.median(own), f" (target {target})" if number == 1 else ""
        speed = (
            f"{tokens / middle:6.1f} tokens/s ({tokens / max(own):.1f} to {tokens / min(own):.1f})"
        )
        print(
            f"  {name:48} {speed}" + (f"; Endstop is {middle / ours:.2f} x{aim}" if number else "")
        )
    operations, weight_bytes = least_effort(work)
    rate, bandwidth = limits()
    print(
        f"  Endstop is at {operations / ours / rate:.0%} of the matrix rate "
        f"({rate / 1e9:.0f} GFLOP/s), and its weights take {weight_bytes / ours / bandwidth:.0%} "
        f"of the memory bandwidth ({bandwidth / 1e9:.1f} GB/s)"
    )


@cache
def limits():
    return matrix_rate(), memory_bandwidth()


def least_effort(work):
    """The matrix operations that the work needs, and the bytes of reading the weights each step."""
    config = AutoConfig.from_pretrained(MODEL)
    hidden, layers, dim = config.hidden_size, config.num_hidden_layers, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    body = layers * hidden * (2 * (heads + kv_heads) * dim + 3 * config.intermediate_size)
    head, samples = hidden * config.vocab_size, work.prompts * work.n
    length = work.prompt_tokens + work.new_tokens

    def multiply_adds(start, stop):
        return sum(body + 2 * layers * heads * dim * (at + 1) for at in range(start, stop))

    total = work.prompts * multiply_adds(0, work.prompt_tokens)
    total += samples * (multiply_adds(work.prompt_tokens, length - 1) + head * work.new_tokens)
    return 2 * total, 2 * (body + head) * work.new_tokens


def stream():
    compare(Work(1, 16, 1, 128), target=1.1, rounds=7)


def rollouts():
    compare(Work(8, 128, 8, 64), target=1.25, rounds=3)


def long():
    compare(Work(2, 1024, 8, 256), target=2.5, rounds=3, with_transformers=False)


def drafts():
    """Each prompt is a passage, and then its beginning again."""
    random.seed(0)
    prompts = [each + CHECKPOINT.encode("\n\n") + each[1:9] for each in fresh_prompts(6, 96)]
    params = {"greedy": True, "max_tokens": 64, "min_tokens": 64}

    def on_the_next_prompt(llm):
        remaining = iter(prompts)
        return lambda: llm.generate(next(remaining))

    with (
        LLM(CHECKPOINT, params=params) as llm,
        LLM(CHECKPOINT, params=params, draft="lookup") as drafting,
    ):
        plain, lookup = median_seconds([*map(on_the_next_prompt, (llm, drafting))], 5)
    print(f"Copying with lookup: {64 / lookup:.1f} tokens/s, {plain / lookup:.2f} x plain")


def scaling():
    bound = 64 << 20
    with LLM(CHECKPOINT, kv_cache_bytes=bound, max_model_len=256) as llm:
        resident = {}

        def run(count):
            llm.generate(fresh_prompts(count, 128), max_tokens=16, ignore_eos=True)
            resident.setdefault(count, resident_mebibytes())

        counts = (8, 80)
        times = median_seconds([partial(run, count) for count in counts], 3)
    for count, seconds in zip(counts, times, strict=True):
        print(f"{count:3} prompts: {seconds:5.1f} s, {resident[count]} MiB resident")
    print(f"Ten times the prompts take {times[1] / times[0]:.1f} times as long (target 10)")


def start():
    """A new process, from its start to its first token, without and then with compiled kernels."""
    command = [
        sys.executable,
        "-c",
        f"import endstop; endstop.LLM({MODEL!r}).generate('Hi', max_tokens=1)",
    ]
    with tempfile.TemporaryDirectory() as cache_folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_folder}
        run = partial(subprocess.run, command, env=environment, capture_output=True, check=True)
        first, later = seconds_of(run), seconds_of(run)
    print(f"First run: {first:.0f} s, of which {first - later:.0f} s compile (target 60)")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (scaling, stream, rollouts, long, drafts, start)}
    for name in [word for word in sys.argv[1:] if word in parts] or parts:
        parts[name]()
