"""The forward pass of Llama and its close kin on the CPU, as one kernel.

For one stream, transformers' own forward pass spends longer in Python than in reading the weights.
This one reads the same modules' weights, so it follows their updates.
"""

from itertools import chain
from typing import Any

import numpy as np
import torch

from endstop.engine.attention import LayerCache
from endstop.engine.cpu_attention import CpuAttention
from endstop.engine.model import Model
from endstop.engine.rope import trained_context
from endstop.kernels import cpu_llama
from endstop.kernels.cpu import Array
from endstop.kernels.cpu_linear import PackedLinear
from endstop.kernels.cpu_tile import PANEL

# By name, since a short trial cannot show what another architecture does only to large values.
_ARCHITECTURES = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


def can_fuse(model: Model) -> bool:
    """For a model whose linear layers are packed."""
    kind = type(model)
    if kind.__name__ not in _ARCHITECTURES or not kind.__module__.startswith("transformers."):
        return False
    layers = model.model.layers
    linears = [each for layer in layers for each in _linears(layer)]
    return (
        model.dtype == torch.float32
        and model.config.hidden_act == "silu"
        and isinstance(model.lm_head, PackedLinear)
        and all(
            isinstance(each, PackedLinear) and not each.out_features % PANEL for each in linears
        )
        and all(_vectors(layer).keys() <= set(cpu_llama.VECTORS) for layer in layers)
    )


class FusedLlama:
    """Its reference is the model's own forward pass, which it must match at load."""

    def __init__(self, model: Model, caches: list[LayerCache]) -> None:
        body, config, attention = model.model, model.config, model.model.layers[0].self_attn
        self._model, self._caches, self._head = model, caches, model.lm_head
        self._linears = [each for layer in body.layers for each in _linears(layer)]
        # An update writes into these, so the views and addresses hold.
        self._embeddings, self._last_norm = (
            body.embed_tokens.weight.numpy(),
            body.norm.weight.numpy(),
        )
        self._vectors = np.array([_addresses(_vectors(layer)) for layer in body.layers])
        self._heads = config.num_attention_heads, config.num_key_value_heads, attention.head_dim
        self._width = config.intermediate_size
        self._constants = float(attention.scaling), float(config.rms_norm_eps)
        self._rope: Array = np.empty((0, 2, attention.head_dim // 2), np.float32)

    def __call__(
        self, token_ids: list[int], positions: list[int], wanted: list[int], attention: CpuAttention
    ) -> torch.Tensor:
        """The logits of the `wanted` tokens."""
        if max(positions) >= len(self._rope):
            self._extend_rope(max(positions) + 1)
        places = np.fromiter(chain.from_iterable(each.place for each in self._linears), np.int64)
        matrices = places.reshape(len(self._caches), -1, 2)
        weights = matrices, self._vectors, self._last_norm, self._head.panels, self._rope
        state = self._activations(token_ids, wanted)
        caches = [(c.keys.data_ptr(), c.values.data_ptr(), c.window or 0) for c in self._caches]
        cpu_llama.forward(
            cpu_llama.Weights(*weights, *self._constants),
            state,
            np.array(caches),
            self._caches[0].keys.shape[1],
            attention.plan,
        )
        return torch.from_numpy(state.logits[:, : self._head.out_features])

    def _extend_rope(self, count: int) -> None:
        """By the model's own module. Some change all their angles past the trained context."""
        count = max(count, min(2 * count, trained_context(self._model.config)))
        positions = torch.arange(len(self._rope), count)[None]
        angles = torch.stack(self._model.model.rotary_emb(positions.float(), positions), dim=2)
        self._rope = np.concatenate([self._rope, angles[0, :, :, : self._rope.shape[2]].numpy()])

    def _activations(self, token_ids: list[int], wanted: list[int]) -> cpu_llama.Activations:
        def buffer(*shape: int) -> Array:
            return np.empty((len(token_ids), *shape), np.float32)

        (heads, kv_heads, dim), embedded = self._heads, self._embeddings[token_ids]
        return cpu_llama.Activations(
            residual=np.zeros(embedded.shape, np.float32),
            update=embedded,
            normed=buffer(embedded.shape[1]),
            qkv=buffer(heads + 2 * kv_heads, dim),
            mixed=buffer(heads, dim),
            gate_up=buffer(2 * self._width),
            activated=buffer(self._width),
            wanted=np.array(wanted, np.int64),
            logits=np.empty((len(wanted), len(self._head.panels) * PANEL), np.float32),
        )


def _linears(layer: Any) -> list[Any]:
    children = dict(layer.self_attn.named_children()) | dict(layer.mlp.named_children())
    return [children[name] for name in cpu_llama.MATRICES]


def _vectors(layer: Any) -> dict[str, torch.Tensor]:
    """All its parameters, since packed weights are none."""
    return {".".join(name.split(".")[-2:]): each for name, each in layer.named_parameters()}


def _addresses(vectors: dict[str, torch.Tensor]) -> list[int]:
    return [vectors[name].data_ptr() if name in vectors else 0 for name in cpu_llama.VECTORS]
