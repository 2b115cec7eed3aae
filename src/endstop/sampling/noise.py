"""Sampling noise as a hash of (seed, position, token id).

No generator state is carried, so a draw cannot depend on the batch, on a restart or on drafts.
Changing anything here changes what every stored seed replays.
"""

import torch

from endstop.kernels.layout import MIX_1, MIX_2

_BITS_32, _BITS_64 = (1 << 32) - 1, (1 << 64) - 1


def noise_key(seed: int, position: int) -> tuple[int, int]:
    """Two 32-bit words that select one row of noise."""
    key = _splitmix64(_splitmix64(seed) + position)
    return key & _BITS_32, key >> 32


def gumbel_noise(seed: int, position: int, vocab_size: int, device: torch.device) -> torch.Tensor:
    """Standard Gumbel noise: [vocabulary], float64."""
    low, high = noise_key(seed, position)
    token_ids = torch.arange(vocab_size, device=device)
    uniform = (_mix32(_mix32(token_ids ^ low) ^ high).double() + 0.5) / 2**32
    # Small hashes give large noise, which keeps the winners precise in float32 too.
    return -torch.log(-torch.log1p(-uniform))


def batch_noise(low: torch.Tensor, high: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """The same in float32, for [rows, 1] of each key word: [rows, vocabulary]."""
    words = torch.arange(vocab_size, dtype=torch.int32, device=low.device) ^ low.long().int()
    words = _mix_in_place(_mix_in_place(words).bitwise_xor_(high.long().int()))
    uniform = words.view(torch.uint32).float().add_(0.5).mul_(2**-32).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix_in_place(words: torch.Tensor) -> torch.Tensor:
    """`_mix32` on int32, whose products wrap as they should and whose shifts copy the sign."""
    for shift, factor in ((16, MIX_1 - 2**32), (13, MIX_2 - 2**32), (16, 1)):
        words ^= (words >> shift).bitwise_and_(_BITS_32 >> shift)
        words *= factor
    return words


def _splitmix64(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) & _BITS_64
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _BITS_64
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _BITS_64
    return value ^ (value >> 31)


def _mix32(words: torch.Tensor) -> torch.Tensor:
    words = ((words ^ (words >> 16)) * MIX_1) & _BITS_32
    words = ((words ^ (words >> 13)) * MIX_2) & _BITS_32
    return words ^ (words >> 16)
