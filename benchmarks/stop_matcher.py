"""Text and four stop strings, one token a call, against vLLM's detokenizer.

It runs in vLLM's environment, so that both are timed in one process.
"""

import time

from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from endstop import Checkpoint, StopMatcher

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOPS = ["</answer>", "\n\nQuestion:", "Observation:", "<|im_start|>user"]
TOKENS, WINDOW = 101_000, 1000


def microseconds(feed, token_ids):
    """For each window of tokens."""
    times = []
    for start in range(0, len(token_ids), WINDOW):
        steps = [[token] for token in token_ids[start : start + WINDOW]]
        started = time.perf_counter()
        for step in steps:
            feed(step)
        times.append((time.perf_counter() - started) / len(steps) * 1e6)
    return times


def vllm_feed(tokenizer):
    fields = dict.fromkeys(EngineCoreRequest.__struct_fields__[:9])
    fields |= {
        "request_id": "0",
        "prompt_token_ids": [1],
        "sampling_params": SamplingParams(stop=STOPS),
    }
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, EngineCoreRequest(**fields))
    return lambda step: (
        detokenizer.update(step, False),
        detokenizer.get_next_output_text(False, True),
    )


if __name__ == "__main__":
    checkpoint, tokenizer = Checkpoint.load(MODEL), AutoTokenizer.from_pretrained(MODEL)
    with open("LICENSE", encoding="utf-8") as prose:
        text = checkpoint.encode(prose.read())[:WINDOW]  # every window holds the same tokens
    token_ids = text * (TOKENS // WINDOW)
    ours, theirs = (
        list(map(min, *(microseconds(feed(), token_ids) for _ in range(5))))
        for feed in (
            lambda: StopMatcher(checkpoint, {"stop": STOPS}).feed,
            lambda: vllm_feed(tokenizer),
        )
    )
    mean, peer = sum(ours) / len(ours), sum(theirs) / len(theirs)
    print(f"Endstop {mean:.2f} µs a token, vLLM {peer:.2f} µs: {peer / mean:.1f} times faster")
    print(
        f"The first 1,000 tokens take {ours[0]:.2f} µs, and those after 100,000 {ours[-1]:.2f} µs"
    )
