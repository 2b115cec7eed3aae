"""A Llama's forward pass in one launch, with no Python between its steps."""

from itertools import accumulate
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import prange
from numba.core import cgutils
from numba.extending import intrinsic

from endstop.kernels import cpu_attention as attention
from endstop.kernels.cpu import LOG2_E, Array, Share, as_written, exp2, inner, parallel, stretch_of
from endstop.kernels.cpu_linear import multiply_share
from endstop.kernels.cpu_norm import normalise_row
from endstop.kernels.cpu_phases import finish_share, new_progress, take_share
from endstop.kernels.cpu_tile import PANEL

# A layer's weights come as addresses, so that one compiled kernel takes any number of layers.
# A row of `matrices`, each as an address and the last dimension of its panels:
MATRICES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_Q, _K, _V, _O, _GATE, _UP, _DOWN = range(len(MATRICES))
# A row of `vectors`, in float32, with the address 0 for one that the model lacks:
VECTORS = (
    *("q_proj.bias", "k_proj.bias", "v_proj.bias", "q_norm.weight", "k_norm.weight"),
    *("input_layernorm.weight", "post_attention_layernorm.weight"),
)
_BIASES, _HEAD_NORMS, _INPUT_NORM, _MLP_NORM = 0, 3, 5, 6
# A row of `caches`: two addresses, and the sliding window or 0.
_KEYS, _VALUES, _WINDOW = range(3)

# A layer's phases. Threads share a product by its outputs, and the rest by tokens.
_NORM, _QKV, _ROTATE, _ATTEND, _OUT, _NORM_AGAIN, _GATE_UP, _ACTIVATE, _SHRINK, _PHASES = range(10)


class Weights(NamedTuple):
    """The caller keeps alive all that the addresses point to."""

    matrices: Array  # [layers, 7, 2]
    vectors: Array  # [layers, 7]
    last_norm: Array  # [hidden]
    head: Array  # packed
    rope: Array  # [positions, 2, dim / 2]: cosines and sines
    scale: float  # of attention
    epsilon: float


class Activations(NamedTuple):
    """A layer's output is `residual + update`: the next norm adds them up."""

    residual: Array  # [tokens, hidden]
    update: Array
    normed: Array
    qkv: Array  # [tokens, heads + 2 * kv_heads, dim]
    mixed: Array  # [tokens, heads, dim]
    gate_up: Array  # [tokens, 2 * intermediate]
    activated: Array  # [tokens, intermediate]
    wanted: Array  # the tokens that get logits
    logits: Array  # [wanted, the head's padded width]


def forward(
    weights: Weights, state: Activations, caches: Array, slot_count: int, plan: attention.Plan
) -> None:
    """caches: [layers, 3]."""
    progress = new_progress(len(caches) * _PHASES + 2)  # the last norm, and the head
    _forward(weights, state, caches, slot_count, plan, progress)


@parallel
def _forward(
    weights: Weights,
    state: Activations,
    caches: Array,
    slot_count: int,
    plan: attention.Plan,
    progress: Array,
    lanes: int,
) -> None:
    heads, dim = state.mixed.shape[1:]
    kv_heads = (state.qkv.shape[1] - heads) // 2
    for _ in prange(lanes):
        scratch = attention.make_scratch(plan, heads // kv_heads, dim, dim)
        cache_shape = kv_heads, slot_count, dim
        _run_lane(weights, state, caches, cache_shape, plan, scratch, progress, lanes)


@inner
def _run_lane(
    weights: Weights,
    state: Activations,
    caches: Array,
    cache_shape: tuple[int, int, int],
    plan: attention.Plan,
    scratch: attention.Scratch,
    progress: Array,
    shares: int,
) -> None:
    reached = np.int64(0)
    while True:
        reached, number = take_share(progress, reached, shares)
        if reached < 0:
            return
        (layer, phase), share = divmod(reached, _PHASES), (number, shares)
        if layer == len(caches):
            _logits(phase, weights, state, share)
        elif phase in (_QKV, _OUT, _GATE_UP, _SHRINK):
            _project(phase, weights.matrices[layer], state, share)
        else:
            keys = _array_at(caches[layer, _KEYS], cache_shape, np.float32)
            values = _array_at(caches[layer, _VALUES], cache_shape, np.float32)
            if phase == _ATTEND:
                scoring = weights.scale, caches[layer, _WINDOW], 0.0, weights.last_norm[:0]
                qkv, mixed = state.qkv, state.mixed
                attention.attend_share(qkv, keys, values, plan, scoring, scratch, mixed, share)
            else:
                _token_by_token(phase, weights, layer, state, keys, values, plan.tokens, share)
        finish_share(progress, reached)


@inner
def _logits(phase: int, weights: Weights, state: Activations, share: Share) -> None:
    if phase == _NORM:
        start, stop = stretch_of(len(state.wanted), share)
        for row in range(start, stop):
            _add_and_normalise(state, state.wanted[row], weights.last_norm, weights.epsilon, row)
    else:
        x = state.normed[: len(state.wanted)]
        multiply_share(x, weights.head, state.logits, np.int64(0), share)


@inner
def _project(phase: int, matrices: Array, state: Activations, share: Share) -> None:
    tokens, heads, dim = state.mixed.shape
    if phase == _QKV:
        x, first, last, output = state.normed, _Q, _V, state.qkv.reshape(tokens, -1)
    elif phase == _OUT:
        x, first, last, output = state.mixed.reshape(tokens, -1), _O, _O, state.update
    elif phase == _GATE_UP:
        x, first, last, output = state.normed, _GATE, _UP, state.gate_up
    else:
        x, first, last, output = state.activated, _DOWN, _DOWN, state.update
    column = 0  # the matrices' outputs go side by side, and all but the queries are equally wide
    for matrix in range(first, last + 1):
        outputs = heads * dim if matrix == _Q else (output.shape[1] - column) // (last + 1 - matrix)
        shape = outputs // PANEL, x.shape[1], matrices[matrix, 1]
        panels = _array_at(matrices[matrix, 0], shape, np.int16)
        multiply_share(x, panels, output, column, share)
        column += outputs


@inner
def _token_by_token(
    phase: int,
    weights: Weights,
    layer: int,
    state: Activations,
    keys: Array,
    values: Array,
    tokens: Array,
    share: Share,
) -> None:
    vectors, heads = weights.vectors[layer], state.mixed.shape[1]
    start, stop = stretch_of(len(tokens), share)
    for each in range(start, stop):
        token = tokens[each, attention.PLACE]
        if phase == _ACTIVATE:
            _silu_and_multiply(state.gate_up[token], state.activated[token])
        elif phase == _ROTATE:
            qkv, rope = state.qkv[token], weights.rope[tokens[each, attention.POSITION]]
            _finish_heads(qkv, heads, vectors, weights.epsilon, rope[0], rope[1])
            key, value = qkv[heads : heads + len(keys)], qkv[heads + len(keys) :]
            attention.store(key, value, keys, values, tokens[each, attention.SLOT])
        else:
            address = vectors[_INPUT_NORM if phase == _NORM else _MLP_NORM]
            weight = _array_at(address, weights.last_norm.shape, np.float32)
            _add_and_normalise(state, token, weight, weights.epsilon, token)


@inner
def _add_and_normalise(
    state: Activations, token: int, weight: Array, epsilon: float, row: int
) -> None:
    _add(state.residual[token], state.update[token])
    normalise_row(state.residual[token], weight, epsilon, state.normed[row])


@inner
def _finish_heads(
    qkv: Array, heads: int, vectors: Array, epsilon: float, cos: Array, sin: Array
) -> None:
    """One token's biases, head norms and RoPE, in place."""
    kv_heads, dim, first = (len(qkv) - heads) // 2, qkv.shape[1], 0
    for part in (_Q, _K, _V):
        count = heads if part == _Q else kv_heads
        for head in range(count):
            x = qkv[first + head]
            if vectors[_BIASES + part]:
                _add(x, _array_at(vectors[_BIASES + part], (count, dim), np.float32)[head])
            if part != _V and vectors[_HEAD_NORMS + part]:
                weight = _array_at(vectors[_HEAD_NORMS + part], (dim,), np.float32)
                normalise_row(x, weight, epsilon, x)
            lower, upper = x[: dim // 2], x[dim // 2 :]
            for d in range(len(lower) if part != _V else 0):
                a, b = lower[d], upper[d]
                lower[d], upper[d] = _turned(a, b, cos[d], sin[d])
        first += count


@as_written
def _turned(a: np.float32, b: np.float32, cos: np.float32, sin: np.float32) -> Any:
    return a * cos - b * sin, b * cos + a * sin


@inner
def _add(target: Array, added: Array) -> None:
    for i in range(len(target)):
        target[i] += added[i]


@as_written
def _silu_and_multiply(gate_up: Array, output: Array) -> None:
    up = gate_up[len(output) :]
    for i in range(len(output)):
        gate = gate_up[i]
        fall = exp2(abs(gate) * np.float32(-LOG2_E))
        output[i] = gate * (np.float32(1) if gate >= 0 else fall) / (np.float32(1) + fall) * up[i]


@intrinsic
def _array_at(context: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """`numba.carray`, for kernels that keep no reference counts."""
    kind = numba.types.Array(dtype.instance_type, len(shape), "C")

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        sizes, itemsize = cgutils.unpack_tuple(builder, arguments[1]), kind.dtype.bitwidth // 8
        strides = accumulate(sizes[:0:-1], builder.mul, initial=cgutils.intp_t(itemsize))
        data = builder.inttoptr(arguments[0], array.data.type)
        layout = {"shape": sizes, "strides": [*strides][::-1], "itemsize": itemsize}
        context.populate_array(array, data=data, meminfo=None, **layout)
        return array._getvalue()

    return numba.core.typing.signature(kind, numba.int64, shape, dtype), build
