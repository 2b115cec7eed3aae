"""A checkpoint's metadata: EOS ids, token bytes and its chat format. No weights and no torch.

`Checkpoint.load` reads the tokenizer and the config files. It joins the EOS ids from all of them,
and works out each token's bytes, which are what stop strings match.
"""

from endstop.checkpoint.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
