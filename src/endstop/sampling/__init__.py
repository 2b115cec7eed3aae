"""From logits to tokens. Needs the `local` extra."""

from endstop.sampling.public import sample

__all__ = ["sample"]
