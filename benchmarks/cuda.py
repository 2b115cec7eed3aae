"""On one GPU, with no network: the sampler against a sorting one, the engine against transformers.

The model has Qwen3-0.6B's shape and random weights, in bfloat16.
"""

import random
import tempfile
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.sampler import VOCABULARY, cases
from benchmarks.timing import median_seconds
from endstop import LLM
from endstop.sampling import sample
from tests.support.models import byte_tokenizer

SAMPLING = {"temperature": 0.7, "top_p": 0.9}
# Prompts, their length, `n`, and new tokens.
WORK = {"One stream": (1, 16, 1, 64), "Rollouts": (8, 128, 8, 64), "Long": (4, 2048, 8, 32)}


def timed(*works, repeats):
    def to_its_end(work):
        work()
        torch.cuda.synchronize()

    return median_seconds([partial(to_its_end, work) for work in works], repeats)


def sample_by_sorting(logits, params):
    """As the engines do without FlashInfer."""
    if params.get("greedy"):
        return logits.argmax(1)
    scores = logits / params["temperature"]
    if "top_k" in params or "top_p" in params:
        scores, order = scores.sort(descending=True)
        scores[:, params.get("top_k", VOCABULARY) :] = -torch.inf
        mass = scores.softmax(1)
        scores.masked_fill_(mass.cumsum(1) - mass >= params.get("top_p", 2), -torch.inf)
        scores = torch.empty_like(scores).scatter_(1, order, scores)
    tokens = (scores.softmax(1) / torch.empty_like(scores).exponential_()).argmax(1, keepdim=True)
    return tokens, logits.log_softmax(1).gather(1, tokens)


def sampler():
    for name, (logits, params) in cases("cuda").items():
        works = [partial(each, logits, params) for each in (sample, sample_by_sorting)]
        ours, sorting, amax = timed(*works, partial(logits.amax, 1), repeats=15)
        print(
            f"{name:20} {ours * 1e3:6.2f} ms; sorting {sorting * 1e3:6.2f} ms, so "
            f"{sorting / ours:.2f} x its speed; {ours / amax:.0f} x amax"
        )


def engine():
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    shape |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
    with torch.device("cuda"):
        config = Qwen3Config(vocab_size=VOCABULARY, max_position_embeddings=4096, **shape)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def prompts(count, length):
        return [random.choices(range(256), k=length) for _ in range(count)]

    def ours(count, length, n, new):
        settings = {"n": n, "max_tokens": new, "ignore_eos": True, "logprobs": 0}
        llm.generate(prompts(count, length), **settings, **SAMPLING)

    def theirs(count, length, n, new):
        token_ids = torch.tensor(prompts(count, length), device="cuda")
        settings = {"num_return_sequences": n, "min_new_tokens": new, "max_new_tokens": new}
        mask = torch.ones_like(token_ids)
        model.generate(
            token_ids, attention_mask=mask, do_sample=True, top_k=0, **settings | SAMPLING
        )

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        with LLM(folder, kv_cache_bytes=16 << 30, max_batch_tokens=4096) as llm:
            for name, work in WORK.items():
                seconds, peer = timed(partial(ours, *work), partial(theirs, *work), repeats=3)
                rate = work[0] * work[2] * work[3] / seconds
                print(f"{name:12} {rate:6.0f} tokens/s, {peer / seconds:.2f} x transformers")


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    sampler()
    engine()
