"""The experts that a MoE model routes each token to, kept by KV cache slot.

So a prefix-cache hit gives the routing of the forward pass that made those keys and values.
"""

import inspect
import re
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from endstop.contract.model_input import PAGE_TOKENS
from endstop.contract.replay import UNKNOWN_EXPERT, Experts
from endstop.engine.attention import new_slots
from endstop.engine.model import Model
from endstop.engine.sequence import Spans, Tokens
from endstop.sampling.transfer import index_tensor

# transformers' experts take `(hidden_states, chosen experts, their weights)`.
_CHOSEN_EXPERTS = ("top_k_index", "router_indices")


class RoutingLog:
    """Watches every forward pass, since any request's pages may be shared with one that asks."""

    def __init__(self, model: Model, page_count: int) -> None:
        self._shape = page_count * PAGE_TOKENS, model.config.get_text_config().num_hidden_layers
        self._device = model.device
        self._table = torch.empty(0)  # [slots, layers, top_k], once top_k has been seen
        self._seen: dict[int, list[torch.Tensor]] = defaultdict(list)  # by layer, one for each pass
        self.is_on = False
        for name, module in model.named_modules():
            layer = re.search(r"\blayers\.(\d+)\.", name)
            arguments = [*inspect.signature(module.forward).parameters]
            if layer and arguments[1:2] and arguments[1] in _CHOSEN_EXPERTS:
                hook = partial(self._see, int(layer[1]), arguments[1])
                module.register_forward_pre_hook(hook, with_kwargs=True)
                self.is_on = True

    def begin_step(self) -> None:
        self._seen.clear()

    def store(self, spans: Spans) -> None:
        """After the step's forward passes: one for all the spans, or one for each."""
        if not self._seen:
            return
        lengths = [span.stop - span.start for span in spans]
        by_layer = {}
        for layer, passes in self._seen.items():
            if len(passes) == len(spans):  # such a pass may begin before its span
                passes = [each[-length:] for each, length in zip(passes, lengths, strict=True)]
            by_layer[layer] = torch.cat(passes)
        top_k = max(each.shape[1] for each in by_layer.values())
        if not len(self._table):
            self._table = torch.empty(*self._shape, top_k, dtype=torch.int16, device=self._device)
        rows = self._table.new_full((sum(lengths), *self._table.shape[1:]), UNKNOWN_EXPERT)
        for layer, chosen in by_layer.items():
            rows[:, layer, : chosen.shape[1]] = chosen
        self._table[index_tensor(new_slots(spans), self._device)] = rows

    def read(self, sequence: Tokens, start: int, stop: int) -> Experts:
        """[positions, layers, top_k]"""
        return self._table[index_tensor(sequence.slots(start, stop), self._device)].cpu().numpy()

    def _see(self, layer: int, name: str, module: Any, arguments: Any, keywords: Any) -> None:
        chosen = keywords[name] if name in keywords else arguments[1]
        self._seen[layer].append(chosen.flatten(0, -2))
