"""The sampler on 256 x 151,936 logits, against one `amax` over them."""

from functools import partial

import torch

from benchmarks.timing import median_seconds
from endstop.sampling import sample

ROWS, VOCABULARY = 256, 151_936
SAMPLED = {"temperature": 0.7, "logprobs": 0}
TARGETS = {"Peaked, top-p 0.9": 2.5, "Peaked, top-k 50": 2.5, "Flat, top-p 0.9": 5}


def measure():
    torch.manual_seed(0)
    flat = torch.randn(ROWS, VOCABULARY)
    # Like a language model's: a wide floor, and a few dozen tokens that hold most of the mass.
    peaked = 2 * flat
    peaked.scatter_(1, torch.randint(VOCABULARY, (ROWS, 40)), 14 + 2 * torch.randn(ROWS, 40))
    cases = {
        "Peaked, top-p 0.9": (peaked, SAMPLED | {"top_p": 0.9}),
        "Peaked, top-k 50": (peaked, SAMPLED | {"top_k": 50}),
        "Peaked, both": (peaked, SAMPLED | {"top_k": 50, "top_p": 0.9}),
        "Greedy, no logprob": (peaked, {"greedy": True}),
        "Flat, no filter": (flat, SAMPLED),
        "Flat, top-p 0.9": (flat, SAMPLED | {"top_p": 0.9}),
    }
    for name, (logits, params) in cases.items():
        amax, ours = median_seconds([partial(logits.amax, 1), partial(sample, logits, params)], 15)
        aim = f"; target {TARGETS[name]}" if name in TARGETS else ""
        print(
            f"{name:20} {ours * 1e3:6.1f} ms, {ours / amax:5.2f} x amax ({amax * 1e3:.1f} ms){aim}"
        )


if __name__ == "__main__":
    measure()
