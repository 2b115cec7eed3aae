"""Attention, the sampler and the engine on a GPU, each against a peer in the same run.

Without a GPU, set TRITON_INTERPRET=1: it then runs at toy sizes, only to show that it works.
"""

import random
import tempfile
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks.timing import median_seconds
from endstop import LLM, SamplingParams
from endstop.contract.layers import resolve
from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.attention import GatheredAttention, Scoring
from endstop.engine.cuda_attention import TritonAttention
from endstop.engine.sequence import Span, Tokens
from endstop.sampling.batch import sample_batch
from endstop.sampling.devices import checked_triton_kernels
from endstop.sampling.row import Row
from tests.support.models import save_tiny

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TEMPERATURE = 0.7


def report(name, ours, peers, calls=10, repeats=5):
    """A timing covers several calls, so that one wait for the device is a small part of it."""
    calls, repeats = (calls, repeats) if ON_GPU else (1, 1)

    def finished(work):
        for _ in range(calls):
            work()
        if ON_GPU:
            torch.cuda.synchronize()

    works = [partial(finished, work) for work in (ours, *peers.values())]
    own, *others = median_seconds(works, repeats)
    ratios = (f"{each / own:.2f} x {peer}" for peer, each in zip(peers, others, strict=True))
    print(f"  {name:42} {own / calls * 1e3:9.3f} ms; speed {', '.join(ratios)}")


def time_attention(name, sequences, queries, keys):
    """One layer of Llama 3 8B's shape. Flash attention reads a contiguous cache and stores none."""
    heads, kv_heads, dim = (32, 8, 128) if ON_GPU else (4, 2, 16)
    normal = partial(torch.randn, device=DEVICE, dtype=DTYPE)
    each = keys // PAGE_TOKENS
    pages = random.sample(range(sequences * each), sequences * each)
    spans = [Span(Tokens([]), keys - queries, keys, keys) for _ in range(sequences)]
    for number, span in enumerate(spans):
        span.sequence.pages = pages[number * each : (number + 1) * each]
    new = [normal(1, sequences * queries, n, dim) for n in (heads, kv_heads, kv_heads)]
    caches = [normal(kv_heads, sequences * keys, dim) for _ in range(2)]
    paged = *(tensor.transpose(1, 2) for tensor in new), *caches, Scoring(dim**-0.5)
    whole = [normal(sequences, heads, queries, dim)]
    whole += [cache.view(sequences, kv_heads, keys, dim) for cache in caches]

    def flash():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            scaled_dot_product_attention(*whole, is_causal=queries > 1, enable_gqa=True)

    ours, gathered = (
        partial(kind(spans, DEVICE), *paged) for kind in (TritonAttention, GatheredAttention)
    )
    peers = {"flash attention": flash, "the fallback": gathered}
    report(f"{name}, {sequences} x {keys:,} tokens", ours, peers)


def sample_by_sorting(logits, top_k=None, top_p=None):
    """It also gives the token's raw logprob, as ours does."""
    ordered, ids = (logits / TEMPERATURE).sort(descending=True)
    if top_k:
        ordered, ids = ordered[:, :top_k], ids[:, :top_k]
    shares = ordered.softmax(1)
    if top_p:
        shares.masked_fill_(shares.cumsum(1) - shares >= top_p, 0)
    tokens = ids.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(1, True))
    return tokens, logits.log_softmax(1).gather(1, tokens)


def time_sampler(count, size):
    kernel = checked_triton_kernels(DEVICE).sample
    flat = torch.randn(count, size, device=DEVICE)
    likely = torch.randint(size, (count, 40), device=DEVICE)
    peaked = (2 * flat).scatter_(1, likely, 14 + 2 * torch.randn(count, 40, device=DEVICE))
    cases = {
        "Peaked, top-p 0.9": (peaked, {"top_p": 0.9}),
        "Peaked, top-k 50": (peaked, {"top_k": 50}),
        "Flat, top-p 0.9": (flat, {"top_p": 0.9}),
    }
    for name, (logits, filters) in cases.items():
        params = resolve(SamplingParams(temperature=TEMPERATURE, logprobs=0, **filters))
        ours = partial(sample_batch, logits, [Row(params, seed) for seed in range(count)], kernel)
        peers = {"sorting": partial(sample_by_sorting, logits, **filters)}
        report(f"{name}, {count} x {size:,}", ours, peers)


def time_engine(folder, loads):
    """A random Llama, of 180M weights on a GPU. Its vocabulary is bytes, so sampling is cheap."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 2048}
    save_tiny(folder, "llama", initializer_range=0.02, **sizes if ON_GPU else {})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE)
    shared = {"temperature": TEMPERATURE, "top_p": 0.9}

    def prompts(count, length):
        return torch.randint(256, (count, length))  # new ones each time, so none is cached

    def ours(count, length, n, new):
        settings = {"n": n, "max_tokens": new, "ignore_eos": True, "logprobs": 0}
        llm.generate(prompts(count, length).tolist(), **shared, **settings)

    def theirs(count, length, n, new):
        ids = prompts(count, length).to(DEVICE)
        settings = {"num_return_sequences": n, "min_new_tokens": new, "max_new_tokens": new}
        settings |= {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "top_k": 0}
        model.generate(ids, do_sample=True, **shared, **settings)

    with LLM(folder, device=DEVICE, dtype=DTYPE, kv_cache_bytes=2 << 30) as llm:
        for load in loads:
            name = "{} prompts of {:,} tokens, n {}, {} new".format(*load)
            peers = {"transformers": partial(theirs, *load)}
            report(name, partial(ours, *load), peers, calls=1, repeats=3)


@torch.inference_mode()
def measure():
    random.seed(0)
    torch.manual_seed(0)
    disable_progress_bar()
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU, so these figures mean nothing.")
    print("A speed over 1 is a win for Endstop.\nAttention")
    decodes, prefill = ([(128, 2000), (2, 32_768)], 4096) if ON_GPU else ([(2, 32)], 32)
    for sequences, keys in decodes:
        time_attention("Decode", sequences, 1, keys)
    time_attention("Prefill", 1, prefill, prefill)
    print("Sampler")
    for count, size in [(256, 151_936), (1, 151_936)] if ON_GPU else [(2, 300)]:
        time_sampler(count, size)
    print("Engine")
    loads = [(1, 16, 1, 64), (8, 128, 8, 64), (8, 1024, 8, 64)] if ON_GPU else [(2, 8, 2, 4)]
    with tempfile.TemporaryDirectory() as folder:
        time_engine(folder, loads)


if __name__ == "__main__":
    measure()
