"""What a Llama layer does between its matrix products, with no tensor in between."""

import numpy as np

from endstop.kernels.cpu import LOG2_E, Array, exp2, inner, serial
from endstop.kernels.cpu_norm import normalise_row


@serial
def add_and_normalise(
    residual: Array, update: Array, weight: Array, epsilon: float, output: Array
) -> None:
    """All but `weight` are [tokens, hidden]. `residual` takes the sum."""
    for token in range(len(residual)):
        row, added = residual[token], update[token]
        for i in range(len(row)):
            row[i] += added[i]
        normalise_row(row, weight, epsilon, output[token])


@serial
def split_and_rotate(
    projected: Array,  # [tokens, heads + 2 * kv_heads, dim]: queries, keys, values
    query_norm: Array,  # [dim], or empty
    key_norm: Array,
    epsilon: float,
    cos: Array,  # [tokens, dim]
    sin: Array,
    query: Array,  # [tokens, heads, dim]
    key: Array,  # [tokens, kv_heads, dim]
    value: Array,
) -> None:
    heads, kv_heads = query.shape[1], key.shape[1]
    for token in range(len(projected)):
        for head in range(heads + kv_heads):
            source, norm = projected[token, head], query_norm if head < heads else key_norm
            target = query[token, head] if head < heads else key[token, head - heads]
            if len(norm):
                normalise_row(source, norm, epsilon, source)
            _rotate(source, cos[token], sin[token], target)
        for head in range(kv_heads):
            source, target = projected[token, heads + kv_heads + head], value[token, head]
            for d in range(len(target)):
                target[d] = source[d]


@inner
def _rotate(x: Array, cos: Array, sin: Array, output: Array) -> None:
    half = len(x) // 2
    upper, upper_output = x[half:], output[half:]
    for d in range(half):
        output[d] = x[d] * cos[d] - upper[d] * sin[d]
    for d in range(half):
        upper_output[d] = upper[d] * cos[d] + x[d] * sin[d]


@serial
def silu_and_multiply(projected: Array, output: Array) -> None:
    """projected: [tokens, 2 * width], the gates first. output: [tokens, width]."""
    for token in range(len(output)):
        row = output[token]
        gate, up = projected[token], projected[token][len(row) :]
        for i in range(len(row)):
            fall = exp2(abs(gate[i]) * np.float32(-LOG2_E))
            sigmoid = (np.float32(1) if gate[i] >= 0 else fall) / (np.float32(1) + fall)
            row[i] = gate[i] * sigmoid * up[i]
