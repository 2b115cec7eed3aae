"""Replays Endstop's sampling noise, as Token-DiFR does (arXiv 2511.20621).

A seeded draw is the token with the highest logit / temperature + noise. Knowing the noise, a
hypothesis names the one token that had to come, which tells far more than its probability does.
"""

import math

import torch
from torch import Tensor

from endstop.audit.compact_logits import BANNED
from endstop.sampling.noise import gumbel_noise

RIVALS = 24  # there are about ln(vocabulary)
_FIRST_LOOK = 64


def noise_and_rivals(edited: Tensor, token: int, seed: int, position: int) -> tuple[float, Tensor]:
    """The sampled token's noise, and the depth and noise of its rivals: [2, RIVALS].

    A rival has more noise than every likelier token. No other can win under any setting.
    """
    noise = gumbel_noise(seed, position, len(edited), edited.device).float()
    own, depths = float(noise[token]), (edited.max() - edited).clamp(max=BANNED)
    noise[token] = -math.inf
    # Sorting the whole vocabulary would take longer than the forward pass.
    likeliest = depths.topk(min(_FIRST_LOOK, len(depths)), largest=False).indices
    ids = torch.cat([likeliest, (noise > noise[likeliest].max()).nonzero()[:, 0]])
    ids = ids[depths[ids].argsort()]
    ids = ids[noise[ids] == noise[ids].cummax(0).values][:RIVALS]
    rivals = torch.full((2, RIVALS), BANNED)
    rivals[0, : len(ids)], rivals[1] = depths[ids].cpu(), -BANNED
    rivals[1, : len(ids)] = noise[ids].cpu()
    return own, rivals


def lead(
    depth: Tensor, noise: Tensor, rivals: Tensor, temperature: float, cut: Tensor | None
) -> Tensor:
    """By how much, in logits, each sampled token beats its best rival within the cut."""
    scores = temperature * rivals[:, 1] - rivals[:, 0]
    if cut is not None:
        scores = scores.masked_fill(rivals[:, 0] > cut[:, None], -BANNED)
    return temperature * noise - depth - scores.amax(1)


def evidence_of_our_noise(noise: Tensor, logprobs: Tensor) -> Tensor:
    """For each token, the log likelihood ratio of "this noise drew it" to "other noise did".

    The noise of a winner with probability p is Gumbel(-ln p), and any other is Gumbel(0). The
    location is understated, so that the test holds up when the claimed settings are wrong.
    """
    location = (-logprobs / 2).clamp(0, 2)
    ratio = location - (-noise).exp() * location.expm1()
    return torch.logaddexp(ratio + math.log(0.99), torch.tensor(math.log(0.01)))
