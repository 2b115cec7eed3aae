"""SmolLM2-135M in float32: the embedded engine against transformers, llama.cpp and vLLM.

Only transformers is a fair peer. The other two are the contract suite's unoptimised builds.

Usage: python -m benchmarks.engine [rollouts] [stream] [scaling] [--no-peers]
"""

import json
import random
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from benchmarks.timing import median_seconds, resident_mebibytes
from endstop import LLM, Checkpoint
from testbed.launch import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS, N, NEW_TOKENS = 8, 128, 8, 64
SAMPLING = {"temperature": 0.7, "top_p": 0.9}
CHECKPOINT = Checkpoint.load(MODEL)
PROSE = CHECKPOINT.encode(" ".join(Path("LICENSE").read_text(encoding="utf-8").split()))


def fresh_prompts(count=PROMPTS):
    """Different each time, so that no engine finds an earlier run in its prefix cache."""
    starts = random.sample(range(len(PROSE) - PROMPT_TOKENS), count)
    return [PROSE[start : start + PROMPT_TOKENS] for start in starts]


def rollout_speed(generate):
    """`generate(prompts, new_tokens)` returns how many tokens it made."""
    generate(fresh_prompts(2), 4)
    started = time.perf_counter()
    tokens = generate(fresh_prompts(), NEW_TOKENS)
    # llama.cpp gives no logprob for the rare token that ends inside a character.
    assert 0.99 <= tokens / (PROMPTS * N * NEW_TOKENS) <= 1, tokens
    return tokens / (time.perf_counter() - started)


def with_endstop(llm):
    def generate(prompts, count):
        done = llm.generate(prompts, n=N, max_tokens=count, ignore_eos=True, logprobs=0, **SAMPLING)
        return sum(len(each.logprobs) for each in done)

    return generate


def with_transformers(model):
    def generate(prompts, count):
        token_ids = torch.tensor(prompts)
        output = model.generate(
            token_ids,
            attention_mask=torch.ones_like(token_ids),
            **{"do_sample": True, "top_k": 0, "num_return_sequences": N, **SAMPLING},
            min_new_tokens=count,
            max_new_tokens=count,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return model.compute_transition_scores(
            output.sequences, output.logits, normalize_logits=True
        ).numel()

    return generate


def tokens_in(reply):
    """Counted by their logprobs, since llama.cpp's usage covers only one of the `n` samples."""
    scored = [choice["logprobs"] for choice in reply["choices"]]
    return sum(len(each.get("content") or each.get("token_logprobs") or ()) for each in scored)


def with_server(url):
    def ask(prompt, count):
        body = {"prompt": prompt, "n": N, "max_tokens": count, "ignore_eos": True, "logprobs": 1}
        data = json.dumps(body | SAMPLING | {"top_k": 0, "min_p": 0}).encode()
        request = urllib.request.Request(
            f"{url}/v1/completions", data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=900) as reply:
            return tokens_in(json.load(reply))

    def generate(prompts, count):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return sum(pool.map(ask, prompts, [count] * len(prompts)))

    return generate


def rollouts():
    speeds = {}
    with LLM(CHECKPOINT) as llm:
        speeds["Endstop"] = rollout_speed(with_endstop(llm))
    if "--no-peers" not in sys.argv:
        speeds["transformers"] = rollout_speed(with_transformers(plain_model()))
        folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
        slots = [
            "--parallel",
            "64",
            "--ctx-size",
            "16384",
            "--threads",
            str(torch.get_num_threads()),
        ]
        for name, engine, arguments in [("llama.cpp", "llamacpp", slots), ("vLLM", "vllm", [])]:
            with (
                tempfile.NamedTemporaryFile() as log,
                serve(engine, folder, None, arguments, Path(log.name)) as url,
            ):
                speeds[name] = rollout_speed(with_server(url))
    for name, speed in speeds.items():
        print(f"{name:13} {speed:6.1f} tokens/s; Endstop is {speeds['Endstop'] / speed:.2f} x")


def plain_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def stream():
    model, exactly = plain_model(), {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}

    def short():
        return torch.tensor(fresh_prompts(1))[:, :16]

    def copying():
        """A passage, and then its beginning again."""
        passage = fresh_prompts(1)[0][:96]
        return passage + CHECKPOINT.encode("\n\n") + passage[:8]

    def in_turns(prompt, *generators):
        random.seed(0)
        prompts = [prompt() for _ in range(6)]

        def on_the_next_prompt(generate, remaining):
            return lambda: generate(next(remaining), **exactly)

        return median_seconds([on_the_next_prompt(each, iter(prompts)) for each in generators], 5)

    greedy = {"params": {"greedy": True}}
    with LLM(CHECKPOINT, **greedy) as llm:
        ours, theirs = in_turns(short, llm.generate, model.generate)
        with LLM(CHECKPOINT, **greedy, draft="lookup") as drafting:
            copy, lookup = in_turns(copying, llm.generate, drafting.generate)
    print(f"One stream: {NEW_TOKENS / ours:.1f} tokens/s, {theirs / ours:.2f} x transformers")
    print(f"Copying with lookup: {NEW_TOKENS / lookup:.1f} tokens/s, {copy / lookup:.2f} x plain")


def scaling():
    bound = 64 << 20
    with LLM(CHECKPOINT, kv_cache_bytes=bound, max_model_len=256) as llm:
        resident = {}

        def run(count):
            llm.generate(fresh_prompts(count), max_tokens=16, ignore_eos=True)
            resident.setdefault(count, resident_mebibytes())

        counts = (8, 80)
        times = median_seconds([partial(run, count) for count in counts], 3)
    for count, seconds in zip(counts, times, strict=True):
        print(f"{count:3} prompts: {seconds:5.1f} s, {resident[count]} MiB resident")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (scaling, rollouts, stream)}
    for name in [word for word in sys.argv[1:] if word in parts] or parts:
        parts[name]()
