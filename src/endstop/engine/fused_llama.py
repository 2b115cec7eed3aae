"""The forward pass of Llama and its close kin on the CPU, as nine kernel calls a layer.

For one stream, transformers' own forward pass spends longer in Python than in reading the weights.
This one reads the same modules' weights, so it follows their updates.
"""

from typing import Any

import numpy as np
import torch

from endstop.engine.attention import LayerCache, Scoring
from endstop.engine.cpu_attention import CpuAttention
from endstop.engine.model import Model
from endstop.kernels.cpu import Array
from endstop.kernels.cpu_decoder import add_and_normalise, silu_and_multiply, split_and_rotate
from endstop.kernels.cpu_linear import PackedLinear, multiply, product
from endstop.kernels.cpu_tile import PANEL

# By name, since a short trial cannot show what another architecture does only to large values.
_ARCHITECTURES = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
_NO_NORM = np.empty(0, np.float32)


def can_fuse(model: Model) -> bool:
    """For a model whose linear layers are packed."""
    kind = type(model)
    if kind.__name__ not in _ARCHITECTURES or not kind.__module__.startswith("transformers."):
        return False
    linears = [each for name, each in model.named_modules() if name.endswith("_proj")]
    return (
        model.dtype == torch.float32
        and model.config.hidden_act == "silu"
        and all(isinstance(each, PackedLinear) for each in [*linears, model.lm_head])
        and not any(each.out_features % PANEL for each in linears)
    )


class _Projection:
    """Linear layers with one input, whose outputs go side by side."""

    def __init__(self, *linears: PackedLinear) -> None:
        self._linears, self._biases, start = linears, [], 0
        for each in linears:
            if each.bias is not None:
                self._biases.append((slice(start, start + each.out_features), each.bias.numpy()))
            start += each.out_features

    def __call__(self, x: Array, output: Array) -> None:
        multiply(x, output, *[each.panels for each in self._linears])
        for columns, bias in self._biases:
            output[:, columns] += bias


class _Layer:
    def __init__(self, layer: Any, cache: LayerCache) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.cache, self.scoring = cache, Scoring(attention.scaling, cache.window)
        self.attention_norm = layer.input_layernorm.weight.numpy()
        self.qkv = _Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        self.head_norms = [_NO_NORM if each is None else each.weight.numpy() for each in norms]
        self.out = _Projection(attention.o_proj)
        self.mlp_norm = layer.post_attention_layernorm.weight.numpy()
        self.gate_up, self.down = (
            _Projection(mlp.gate_proj, mlp.up_proj),
            _Projection(mlp.down_proj),
        )


class FusedLlama:
    """Its reference is the model's own forward pass, which it must match at load."""

    def __init__(self, model: Model, caches: list[LayerCache]) -> None:
        body = model.model
        self._config, self._rotary, self._head = model.config, body.rotary_emb, model.lm_head
        self._embeddings = body.embed_tokens.weight.numpy()
        self._layers = [_Layer(*each) for each in zip(body.layers, caches, strict=True)]
        self._last_norm, self._dim = body.norm.weight.numpy(), body.layers[0].self_attn.head_dim

    def __call__(
        self, token_ids: list[int], positions: list[int], wanted: list[int], attention: CpuAttention
    ) -> torch.Tensor:
        """The logits of the `wanted` tokens."""
        config, tokens, dim = self._config, len(token_ids), self._dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        epsilon, width = float(config.rms_norm_eps), config.intermediate_size

        def buffer(*shape: int) -> Array:
            return np.empty((tokens, *shape), np.float32)

        update = self._embeddings[token_ids]
        residual, normed = np.zeros_like(update), np.empty_like(update)
        qkv, mixed = buffer(heads + 2 * kv_heads, dim), buffer(heads, dim)
        flat_qkv, flat_mixed = qkv.reshape(tokens, -1), mixed.reshape(tokens, -1)
        new = buffer(heads, dim), buffer(kv_heads, dim), buffer(kv_heads, dim)
        gate_up, activated = buffer(2 * width), buffer(width)
        angles = self._rotary(torch.from_numpy(update), torch.tensor([positions]))
        cos, sin = (np.ascontiguousarray(each.numpy()[0]) for each in angles)
        for layer in self._layers:
            add_and_normalise(residual, update, layer.attention_norm, epsilon, normed)
            layer.qkv(normed, flat_qkv)
            split_and_rotate(qkv, *layer.head_norms, epsilon, cos, sin, *new)
            caches = layer.cache.keys.numpy(), layer.cache.values.numpy()
            attention.attend((*new, *caches), layer.scoring, mixed)
            layer.out(flat_mixed, update)
            add_and_normalise(residual, update, layer.mlp_norm, epsilon, normed)
            layer.gate_up(normed, gate_up)
            silu_and_multiply(gate_up, activated)
            layer.down(activated, update)
        last = normed[: len(wanted)]
        add_and_normalise(residual[wanted], update[wanted], self._last_norm, epsilon, last)
        return product(torch.from_numpy(last), self._head.panels, self._head.out_features)
