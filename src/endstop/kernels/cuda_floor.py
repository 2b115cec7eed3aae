"""The lowest logit that a filter keeps, in Triton, with no sort and no scratch memory.

A logit x weighs exp((x - peak) * rate). That is its mass for top-p, and 1 at rate 0, for top-k.
The search is over ranks: integers that order as the logits do. It narrows a bracket `low..high`
that holds the floor, and `above` is the weight of the logits over the bracket.
"""

import triton
import triton.language as tl

_BANNED = tl.constexpr(-0x7F800000)  # the rank of minus infinity
_CUTS = tl.constexpr(16)


@triton.jit
def load_block(values, start, size, block: tl.constexpr):
    ids = start + tl.arange(0, block)
    return ids, tl.load(values + ids, mask=ids < size, other=float("-inf"))


@triton.jit
def _rank(x):
    """Both zeros have the same, so they tie."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _logit(rank):
    magnitude = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _weight(x, peak, rate):
    distance = tl.maximum(x - peak, -3e38)  # finite, so that rate 0 gives no NaN
    return tl.where(x > float("-inf"), tl.exp(distance * rate), 0.0)


@triton.jit
def weight_above(values, size, peak, rate, floor, block: tl.constexpr):
    """Of the logits x >= floor, in float64."""
    total = tl.zeros([block], tl.float32)
    for start in range(0, size, block):
        _, x = load_block(values, start, size, block)
        total += tl.where(x >= floor, _weight(x, peak, rate), 0.0)
    return tl.sum(total.to(tl.float64))


@triton.jit
def _listed_weight(ranks, weights, least):
    total = tl.where(ranks[0] >= least, weights[0], 0.0)
    for place in tl.static_range(1, 4):
        total += tl.where(ranks[place] >= least, weights[place], 0.0)
    return tl.sum(total.to(tl.float64))


@triton.jit
def _narrow_by_shortlist(values, size, peak, rate, wanted, low, high, above, block: tl.constexpr):
    """One pass, in which each lane keeps its four best logits of the bracket in registers.

    The list lacks nothing over the best of the fourths. If the floor is there, the bracket closes.
    """
    first = tl.full([block], _BANNED, tl.int32)
    second, third, fourth = first, first, first
    lowest = tl.zeros([block], tl.int32) + high
    for start in range(0, size, block):
        _, x = load_block(values, start, size, block)
        rank = _rank(x)
        inside = (rank >= low) & (rank <= high) & (rank > _BANNED)
        lowest = tl.where(inside, tl.minimum(lowest, rank), lowest)
        rank = tl.where(inside, rank, _BANNED)
        fourth = tl.maximum(fourth, tl.minimum(third, rank))
        third = tl.maximum(third, tl.minimum(second, rank))
        second = tl.maximum(second, tl.minimum(first, rank))
        first = tl.maximum(first, rank)
    ranks = (first, second, third, fourth)
    weights = (
        _weight(_logit(first), peak, rate),
        _weight(_logit(second), peak, rate),
        _weight(_logit(third), peak, rate),
        _weight(_logit(fourth), peak, rate),
    )
    low = tl.min(lowest)
    while low < high:
        middle = ((low.to(tl.int64) + high.to(tl.int64) + 1) >> 1).to(tl.int32)
        enough = above + _listed_weight(ranks, weights, middle) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    high = tl.maximum(low, tl.max(fourth))
    return low, high, above + _listed_weight(ranks, weights, high + 1)


@triton.jit
def _narrow_by_cuts(values, size, peak, rate, wanted, low, high, above, cuts, block: tl.constexpr):
    """One pass, which weighs what lies over each cut. Any cuts within the bracket are correct."""
    totals = tl.zeros([_CUTS, block], tl.float32)
    for start in range(0, size, block):
        _, x = load_block(values, start, size, block)
        rank = _rank(x)
        weight = tl.where(rank <= high, _weight(x, peak, rate), 0.0)
        totals += tl.where(rank[None, :] >= cuts[:, None], weight[None, :], 0.0)
    reached = above + tl.sum(totals.to(tl.float64), 1)
    enough = reached >= wanted
    low = tl.max(tl.where(enough, cuts, low))
    high = tl.min(tl.where(enough, high, cuts - 1))
    return low, high, tl.max(tl.where(enough, above, reached))


@triton.jit
def _cuts(low, high, rate, by_value):
    """Even steps in value suit real logits. Even steps in rank close any bracket in 8 passes."""
    steps = tl.arange(0, _CUTS)
    width = high.to(tl.int64) - low.to(tl.int64) + 1
    cuts = (low.to(tl.int64) + width * steps.to(tl.int64) // _CUTS).to(tl.int32)
    top = _logit(high)
    reach = tl.minimum(top - _logit(low), 20 / tl.maximum(rate, 1e-30))  # further down is no mass
    cuts = tl.where(by_value, _rank(top - reach * (steps.to(tl.float32) / _CUTS)), cuts)
    return tl.minimum(tl.maximum(cuts, low), high)


@triton.jit
def floor_for_weight(values, size, peak, rate, floor, wanted, block: tl.constexpr):
    """The highest logit from which up the weight reaches `wanted`, and no lower than `floor`.

    It takes 1 pass if a few hundred logits are kept, 5 for flat logits, and at most 15.
    """
    low, high = _rank(floor), _rank(peak)
    above, passes = tl.full([], 0, tl.float64), tl.full([], 0, tl.int32)
    while low < high:
        if passes % 4 == 0:
            low, high, above = _narrow_by_shortlist(
                values, size, peak, rate, wanted, low, high, above, block
            )
        else:
            cuts = _cuts(low, high, rate, passes < 4)
            # A smaller block, since each lane holds a sum for each cut.
            low, high, above = _narrow_by_cuts(
                values, size, peak, rate, wanted, low, high, above, cuts, block // 4
            )
        passes += 1
    return _logit(low)


@triton.jit
def floor_within(peak, drop):
    """The lowest float32 x with x - peak >= drop, which is float64."""
    nearest = (peak.to(tl.float64) + drop).to(tl.float32)
    too_low = nearest.to(tl.float64) - peak.to(tl.float64) < drop
    return tl.where(too_low, _logit(_rank(nearest) + 1), nearest)
