"""The probe's next-token logits without an engine, for the set-ups that cannot run one."""

import torch

from endstop import Checkpoint
from endstop.diagnose.probe import Probe


class ScriptedModel:
    def __init__(self, folder):
        self.checkpoint = Checkpoint.load(folder)
        self.tokenizer = self.checkpoint.tokenizer
        self._probe = Probe(self.checkpoint)

    def logits(self, token_ids):
        return torch.from_numpy(self._probe.logits(token_ids))
