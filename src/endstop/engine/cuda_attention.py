"""Attention on a GPU."""

import torch

from endstop.engine.attention import AttentionKind, GatheredAttention


def gpu_attention(device: torch.device, dtype: torch.dtype) -> AttentionKind:
    return GatheredAttention
