"""The probe: a one-layer Llama whose output is known in advance.

It predicts the token `PERIOD` places back, so a prompt of that length is its script. If that token
is banned, the next best differs from it in a low bit of the id. If that token is the die, the next
one is drawn from `DIE_FACES`.
"""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from endstop.checkpoint import Checkpoint
from endstop.contract.errors import CheckpointError

PERIOD = 32
CONTEXT = 4096
DIE = b"~"
DIE_FACES = {b"A": 0.4, b"B": 0.25, b"C": 0.2, b"D": 0.1, b"E": 0.05}
MODEL_TAG = "endstop_probe"

_WIDTH = 64
_BITS = 20
_CONSTANT, _IS_DIE = _BITS, _BITS + 1  # features after the id's bits
_COPY = 32  # attention copies feature i of the scripted token to feature _COPY + i
_ROPE_THETA = 100.0
_SHARPNESS = 13.0  # puts the neighbours of the attended position 40 nats behind it
_OFF_THE_DIE = -40.0


class Probe:
    """What the probe model does, for the tokenizer that it is built on."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        size = checkpoint.model_vocab_size
        if size > 1 << _BITS:
            raise CheckpointError(f"The probe takes up to {1 << _BITS:,} tokens, not {size:,}.")
        ordinary = set(range(size)) - checkpoint.special_token_ids
        self._ids = {checkpoint.token_bytes[token]: token for token in sorted(ordinary)}
        if missing := [data for data in (DIE, *DIE_FACES) if data not in self._ids]:
            raise CheckpointError(f"The probe needs a tokenizer with a token for {missing[0]!r}.")
        self.die = self._ids[DIE]
        self.faces = {self._ids[face]: chance for face, chance in DIE_FACES.items()}

        # [vocabulary, features]. Every row has the same length, so RMSNorm is a constant factor.
        self._features = np.zeros((size, _IS_DIE + 1), np.float32)
        self._features[:, :_BITS] = (np.arange(size)[:, None] >> np.arange(_BITS) & 1) * 2 - 1
        self._readout = self._features.copy()
        self._features[self.die] = 0
        self._features[self.die, _IS_DIE] = math.sqrt(_BITS)
        # A wrong lowest bit costs 20 nats, and each higher one a little more.
        used = np.arange(_BITS) < (size - 1).bit_length()
        self._readout[:, :_BITS] *= 10 * (1 + np.arange(_BITS) / 16) * used
        die_logits = np.full(size, _OFF_THE_DIE)
        die_logits[list(self.faces)] = np.log(list(self.faces.values()))
        self._readout[:, _IS_DIE] = die_logits / math.sqrt(_BITS)

    def token(self, data: bytes) -> int | None:
        """The ordinary token with these bytes."""
        return self._ids.get(data)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The next token's logits, for a sequence of at least `PERIOD` tokens."""
        logits: NDArray[np.float32] = self._readout @ self._features[token_ids[-PERIOD:][0]]
        return logits

    def next_best(self, scripted: int, banned: Collection[int]) -> int:
        logits = self.logits([scripted])
        logits[list(banned)] = -np.inf
        return int(logits.argmax())

    def weights(self) -> dict[str, NDArray[np.float32]]:
        size, features = self._features.shape
        embedding, head = np.zeros((2, size, _WIDTH), np.float32)
        embedding[:, :features], embedding[:, _CONSTANT] = self._features, 1
        head[:, _COPY : _COPY + features] = self._readout / math.sqrt(_WIDTH / (2 * _BITS + 1))

        query, key, value, output, zero = np.zeros((5, _WIDTH, _WIDTH), np.float32)
        gain = math.sqrt(_WIDTH / (_BITS + 1))
        # The query is the key turned back by PERIOD - 1 places, so RoPE's score peaks there.
        angles = -(PERIOD - 1) * _ROPE_THETA ** -np.linspace(0, 1, _WIDTH // 2, endpoint=False)
        query[:, _CONSTANT] = _SHARPNESS / gain * np.concatenate([np.cos(angles), np.sin(angles)])
        key[: _WIDTH // 2, _CONSTANT] = _SHARPNESS / gain
        for feature in (*range(_BITS), _IS_DIE):
            value[feature, feature], output[_COPY + feature, feature] = 1 / gain, 1

        layer, ones = "model.layers.0.", np.ones(_WIDTH, np.float32)
        attention = {"q": query, "k": key, "v": value, "o": output}
        return {
            "model.embed_tokens.weight": embedding,
            "model.norm.weight": ones,
            "lm_head.weight": head,
            f"{layer}input_layernorm.weight": ones,
            f"{layer}post_attention_layernorm.weight": ones,
            **{f"{layer}self_attn.{name}_proj.weight": each for name, each in attention.items()},
            **{f"{layer}mlp.{name}_proj.weight": zero for name in ("gate", "up", "down")},
        }


def is_probe(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get(MODEL_TAG) == 1


def write_model(
    folder: Path,
    vocab_size: int,
    eos_token_id: int | list[int] | None,
    trust_remote_code: bool = False,
) -> None:
    """Add the config and the weights to a folder that holds a tokenizer."""
    from safetensors.numpy import save_file

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        MODEL_TAG: 1,
        "vocab_size": vocab_size,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "head_dim": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "hidden_act": "silu",
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-6,
        "rope_theta": _ROPE_THETA,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "bos_token_id": None,
        "eos_token_id": eos_token_id,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    weights = Probe(Checkpoint.load(folder, trust_remote_code=trust_remote_code)).weights()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
