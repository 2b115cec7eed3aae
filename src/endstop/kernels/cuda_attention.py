"""Paged attention in Triton, for decode and prefill.

A span's queries for one KV head form rows, token by token and within a token head by head, so all
the heads of a group share each read of the cache. A program takes one tile of those rows, and one
split of the keys that they see.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from endstop.contract.model_input import PAGE_TOKENS
from endstop.kernels.triton_cache import give_triton_a_folder

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_TILE_WIDTH = tl.constexpr(5)
_SMALLEST_BLOCK = 16  # that tl.dot takes
# Bounds on one block in shared memory, so that a program fits a card that has 99 KB.
_QUERY_BLOCK_BYTES, _KEY_AND_VALUE_BLOCK_BYTES = 16 << 10, 32 << 10
# Keys are split until there are about four programs for each of an H100's multiprocessors.
_ENOUGH_PROGRAMS, _SMALLEST_SPLIT, _MOST_SPLITS = 512, 256, 32

give_triton_a_folder()


class Tiles(NamedTuple):
    """The work of one launch."""

    # [tiles, 5] in int32: the span's row in the page table, its first token's place in the packed
    # batch, that token's position, the span's token count, and the tile's first row.
    table: torch.Tensor
    rows: int  # in each tile
    longest: int  # the most keys that a span has


def rows_per_tile(query: torch.Tensor, group: int, decoding: bool) -> int:
    most = 32 if query.dtype == torch.float32 else 64  # exact float32 has no tensor cores
    most = min(most, _QUERY_BLOCK_BYTES // (_block(query.shape[-1]) * query.element_size()))
    return _block(min(most, group) if decoding else most)


def attend(
    query: torch.Tensor,  # [heads, tokens, dim]
    key_cache: torch.Tensor,  # [kv_heads, slots, dim], contiguous
    value_cache: torch.Tensor,  # [kv_heads, slots, value_dim], contiguous
    page_table: torch.Tensor,  # [spans, pages], contiguous
    tiles: Tiles,
    output: torch.Tensor,  # [tokens, heads, value_dim], contiguous: the tiles' rows are written
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,  # [heads]
) -> None:
    query = query if query.stride(2) == 1 else query.contiguous()
    (kv_heads, slot_count, dim), value_dim = key_cache.shape, value_cache.shape[2]
    group, tile_count = len(query) // kv_heads, len(tiles.table)
    block_dim, block_value = _block(dim), _block(value_dim)
    widest = 2 * max(block_dim, block_value) * query.element_size()
    most_keys = 32 if query.dtype == torch.float32 else 64
    block_keys = _block(min(most_keys, _KEY_AND_VALUE_BLOCK_BYTES // widest))
    window = min(window or tiles.longest, tiles.longest)
    splits = split_count(tile_count * kv_heads, window)
    parts = tile_count * kv_heads * splits * tiles.rows if splits > 1 else 1
    part_outputs = query.new_empty(parts, block_value, dtype=torch.float32)
    part_log_totals = query.new_empty(parts, dtype=torch.float32)
    shared = tiles.table, output, part_outputs, part_log_totals, group, splits
    blocks = {"value_dim": value_dim, "block_value": block_value, "block_rows": tiles.rows}
    with torch.cuda.device_of(query):  # Triton launches on the thread's current device
        attend_kernel[(tile_count, kv_heads, splits)](
            *shared,
            query,
            key_cache,
            value_cache,
            page_table,
            None if sinks is None else sinks.contiguous(),
            query.stride(0),
            query.stride(1),
            slot_count,
            page_table.shape[1],
            window,
            float(scale),
            None if softcap is None else float(softcap),
            dim=dim,
            block_dim=block_dim,
            block_keys=block_keys,
            **blocks,
            num_warps=4,
            num_stages=2,
            enable_fp_fusion=True,  # Triton warns if it is left to the default
        )
        if splits > 1:
            merge_kernel[(tile_count, kv_heads)](*shared, **blocks, enable_fp_fusion=True)


def split_count(programs: int, keys: int) -> int:
    return max(1, min(_ENOUGH_PROGRAMS // programs, keys // _SMALLEST_SPLIT, _MOST_SPLITS))


def _block(size: int) -> int:
    return max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())


@triton.jit
def _rows(tiles, group, block_rows: tl.constexpr):
    """Each row's place in the packed batch, its position, its head, and whether it exists."""
    tile = tiles + tl.program_id(0) * _TILE_WIDTH
    count = tl.load(tile + 3)
    rows = tl.load(tile + 4) + tl.arange(0, block_rows)
    tokens = tl.minimum(rows // group, count - 1)  # padding repeats the span's last token
    heads = tl.program_id(1) * group + rows % group
    places = (tl.load(tile + 1) + tokens).to(tl.int64)
    return places, tl.load(tile + 2) + tokens, heads.to(tl.int64), rows < count * group


@triton.jit
def _load_vectors(base, offsets, wanted, size: tl.constexpr, block: tl.constexpr):
    """[vectors, block]. The rest is 0 and is not read, since unwritten memory may hold NaN."""
    columns = tl.arange(0, block)
    mask = wanted[:, None]
    if size < block:
        mask = mask & (columns[None, :] < size)
    return tl.load(base + offsets[:, None] + columns[None, :], mask=mask, other=0.0)


@triton.jit
def _store_output(output, vectors, places, heads, exists, group, value_dim: tl.constexpr):
    columns = tl.arange(0, vectors.shape[1])
    offsets = (places * tl.num_programs(1) * group + heads) * value_dim
    mask = exists[:, None] & (columns[None, :] < value_dim)
    vectors = vectors.to(output.dtype.element_ty)
    tl.store(output + offsets[:, None] + columns[None, :], vectors, mask=mask)


@triton.jit
def _parts(split, splits, block_rows: tl.constexpr):
    """Each row's place among the splits' results: [tiles, kv_heads, splits, block_rows]."""
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    return (program * splits + split) * block_rows + tl.arange(0, block_rows)


@triton.jit
def _raise_peak(peak, high):
    """The running maximum, and the same with 0 for minus infinity, which is safe to subtract."""
    peak = tl.maximum(peak, high)
    return peak, tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def _tanh(x):
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)


# What changes from step to step is not specialised on, so a model's kernels compile once.
@triton.jit(
    do_not_specialize=[
        "group",
        "splits",
        "query",
        "head_stride",
        "token_stride",
        "slot_count",
        "table_width",
        "window",
    ]
)
def attend_kernel(
    tiles,
    output,
    part_outputs,
    part_log_totals,
    group,
    splits,
    query,
    key_cache,
    value_cache,
    page_table,
    sinks,
    head_stride,
    token_stride,
    slot_count,
    table_width,
    window,
    scale,
    softcap,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_keys: tl.constexpr,
    value_dim: tl.constexpr,
    block_value: tl.constexpr,
    block_rows: tl.constexpr,
):
    places, positions, heads, exists = _rows(tiles, group, block_rows)
    offsets = heads * head_stride + places * token_stride
    queries = _load_vectors(query, offsets, exists, dim, block_dim)
    pages = page_table + tl.load(tiles + tl.program_id(0) * _TILE_WIDTH).to(tl.int64) * table_width
    first_slot = tl.program_id(1).to(tl.int64) * slot_count  # a cache may pass 2**31 elements

    split = tl.program_id(2)
    first, stop = tl.maximum(tl.min(positions) - window + 1, 0), tl.max(positions) + 1
    share = tl.cdiv(stop - first, splits * block_keys) * block_keys
    first += split * share
    stop = tl.minimum(stop, first + share)

    peak = tl.full([block_rows], float("-inf"), tl.float32)
    total = tl.zeros([block_rows], tl.float32)
    mixed = tl.zeros([block_rows, block_value], tl.float32)
    if sinks is not None:  # one more key with no value, which the first split counts
        peak = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), peak)
        total = tl.where(peak > float("-inf"), 1.0, total)
    for start in range(first, stop, block_keys):
        key_positions = start + tl.arange(0, block_keys)
        wanted = key_positions < stop
        page = tl.load(pages + key_positions // _PAGE_TOKENS, mask=wanted, other=0).to(tl.int64)
        slots = first_slot + page * _PAGE_TOKENS + key_positions % _PAGE_TOKENS
        keys = _load_vectors(key_cache, slots * dim, wanted, dim, block_dim)
        values = _load_vectors(value_cache, slots * value_dim, wanted, value_dim, block_value)
        # Without "ieee", float32 is rounded to TF32.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if softcap is not None:
            scores = _tanh(scores / softcap) * softcap
        ages = positions[:, None] - key_positions[None, :]
        scores = tl.where(wanted[None, :] & (ages >= 0) & (ages < window), scores, float("-inf"))
        new_peak, base = _raise_peak(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - base[:, None]), tl.exp(peak - base)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # a row may see no key of this split
    mixed = mixed / total[:, None]
    if splits == 1:
        _store_output(output, mixed, places, heads, exists, group, value_dim)
    else:
        parts, columns = _parts(split, splits, block_rows), tl.arange(0, block_value)
        pointers = part_outputs + parts[:, None] * block_value + columns[None, :]
        tl.store(pointers, mixed, mask=exists[:, None])
        tl.store(part_log_totals + parts, peak + tl.log(total), mask=exists)


@triton.jit(do_not_specialize=["group", "splits"])
def merge_kernel(
    tiles,
    output,
    part_outputs,
    part_log_totals,
    group,
    splits,
    value_dim: tl.constexpr,
    block_value: tl.constexpr,
    block_rows: tl.constexpr,
):
    """Averages the splits' outputs, each weighted by its share of the softmax's total."""
    places, _, heads, exists = _rows(tiles, group, block_rows)
    peak = tl.full([block_rows], float("-inf"), tl.float32)
    total = tl.zeros([block_rows], tl.float32)
    mixed = tl.zeros([block_rows, block_value], tl.float32)
    for split in range(splits):
        parts = _parts(split, splits, block_rows)
        log_total = tl.load(part_log_totals + parts, mask=exists, other=0.0)
        part = _load_vectors(part_outputs, parts * block_value, exists, block_value, block_value)
        new_peak, base = _raise_peak(peak, log_total)
        weight, decay = tl.exp(log_total - base), tl.exp(peak - base)
        total = total * decay + weight
        mixed = mixed * decay[:, None] + part * weight[:, None]
        peak = new_peak
    _store_output(output, mixed / total[:, None], places, heads, exists, group, value_dim)
