"""A checkpoint's metadata: EOS ids, token bytes and chat rendering. No weights and no torch."""

from endstop.checkpoint.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
