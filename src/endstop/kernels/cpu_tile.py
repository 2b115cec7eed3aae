"""The one float32 matrix product of the CPU kernels, for linear layers and attention alike.

The right-hand side comes as *panels* of 16 columns, in float32 or as bfloat16's bits in int16. Each
output is one chain of multiply-adds, in the order of the inputs. So its bits do not depend on the
other rows, nor on how a long product is cut into calls: batch invariance rests on this.
"""

from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from endstop.kernels.cpu import Array, emit_prefetch, inner

PANEL = 16
TILE = 6  # rows at a time. Their sums take 12 of AVX2's 16 registers, and leave 4 for operands.
_HAS_WIDE_REGISTERS = "+avx512f" in get_host_cpu_features()

_INT = ir.IntType(32)
_HALF = PANEL // 2
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), PANEL), ir.VectorType(_INT, _HALF)
_EVENS_FIRST = [*range(0, PANEL, 2), *range(1, PANEL, 2)]

Pair = tuple[int, int]


@inner
def multiply_pair(
    x: Array,  # [rows, depth]
    weights: Array,  # flat
    step: int,  # from one of a panel's rows to the next, in `weights`
    panels: Pair,  # where two panels begin in `weights`; a lone one is named twice
    upcoming: Pair,  # what to read ahead from there: as much again, without gaps
    output: Array,  # [rows, any width]
    columns: Pair,  # where the two products go in `output`
    accumulate: bool,
) -> None:
    tiles, row = (len(x) + TILE - 1) // TILE, 0
    # The tiles share the reading ahead, so that memory is busy during all of them.
    pace = (PANEL * weights.itemsize + tiles - 1) // tiles
    for tile in range(tiles):
        stop = row + (len(x) - row) // (tiles - tile)  # tiles of 1 or 2 rows are slow
        ahead = upcoming, tile * x.shape[1] * pace, pace
        _tile(x, weights, step, panels, ahead, output, columns, accumulate, row, stop - row)
        row = stop


@intrinsic
def widen(context: Any, stored: Any) -> Any:
    """One element of a panel, as float32."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if stored == numba.float32:
            return arguments[0]
        return builder.bitcast(
            builder.shl(builder.zext(arguments[0], _INT), _INT(16)), _FLOATS.element
        )

    return numba.float32(stored), build


@intrinsic
def _tile(
    context: Any,
    x: Any,
    weights: Any,
    step: Any,
    panels: Any,
    ahead: Any,
    output: Any,
    columns: Any,
    accumulate: Any,
    row: Any,
    count: Any,
) -> Any:
    """Written as LLVM IR, since Numba's own loops would not keep the sums in registers."""

    def build(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        given = [
            context.make_array(kind)(context, b, value) if hasattr(kind, "ndim") else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]
        tile, count = _Tile(b, *given[:-1]), given[-1]
        size = count.type
        for rows in range(1, TILE + 1):
            with b.if_then(b.icmp_signed("==", count, size(rows))):
                if tile.has_registers_for_both(rows):
                    tile.build(rows, [ir.IntType(1)(0), ir.IntType(1)(1)])
                    continue
                differ = b.icmp_signed("!=", *cgutils.unpack_tuple(b, tile.columns))
                with cgutils.for_range(b, b.select(differ, size(2), size(1))) as loop:
                    tile.build(rows, [b.trunc(loop.index, ir.IntType(1))])

    kinds = x, weights, step, panels, ahead, output, columns, numba.boolean, numba.intp, count
    return numba.void(*kinds), build


@dataclass
class _Tile:
    """An IR builder, and `_tile`'s arguments as IR values."""

    b: Any
    x: Any
    weights: Any
    step: Any
    panels: Any
    ahead: Any
    output: Any
    columns: Any
    accumulate: Any
    row: Any

    def build(self, rows: int, sides: list[Any]) -> None:
        """Multiplies so many rows by the first panel of the pair, by the second, or by both."""
        b = self.b
        upcoming, skipped, pace = cgutils.unpack_tuple(b, self.ahead)
        panels = [b.gep(self.weights.data, [self._pick(self.panels, side)]) for side in sides]
        aheads = [b.gep(self.weights.data, [self._pick(upcoming, side)]) for side in sides]
        inputs = [self._start(self.x, row) for row in range(rows)]
        places = {
            (row, panel): b.bitcast(
                b.gep(self._start(self.output, row), [self._pick(self.columns, side)]),
                _FLOATS.as_pointer(),
            )
            for row in range(rows)
            for panel, side in enumerate(sides)
        }
        sums = {key: cgutils.alloca_once_value(b, _FLOATS(None)) for key in places}
        with b.if_then(self.accumulate):
            for key, place in places.items():
                b.store(self._reorder(b.load(place, align=4), _EVENS_FIRST), sums[key])

        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        multiply_add = cgutils.get_or_insert_function(b.module, kind, f"llvm.fmuladd.v{PANEL}f32")
        with cgutils.for_range(b, b.extract_value(self.x.shape, 1)) as loop:
            values = [self._spread(b.load(b.gep(each, [loop.index]))) for each in inputs]
            for panel, (start, ahead) in enumerate(zip(panels, aheads, strict=True)):
                distance = b.add(skipped, b.mul(loop.index, pace))
                emit_prefetch(b, b.gep(b.bitcast(ahead, cgutils.voidptr_t), [distance]))
                weight = self._load(b.gep(start, [b.mul(loop.index, self.step)]))
                for row, value in enumerate(values):
                    total = sums[row, panel]
                    b.store(b.call(multiply_add, [value, weight, b.load(total)]), total)
            body = b.block
        _keep_rolled(body)

        back = [_EVENS_FIRST.index(column) for column in range(PANEL)]
        for key, place in places.items():
            b.store(self._reorder(b.load(sums[key]), back), place, align=4)

    def has_registers_for_both(self, rows: int) -> bool:
        return _HAS_WIDE_REGISTERS or rows <= (2 if self._is_narrow else 3)

    @property
    def _is_narrow(self) -> bool:
        return isinstance(self.weights.data.type.pointee, ir.IntType)

    def _load(self, address: Any) -> Any:
        """A panel's row. A shift widens bfloat16's even columns and a mask its odd ones, which is
        cheaper than keeping their order; the sums are put back in order at the end."""
        b = self.b
        if not self._is_narrow:
            return b.load(b.bitcast(address, _FLOATS.as_pointer()), align=4)
        words = b.load(b.bitcast(address, _WORDS.as_pointer()), align=2)
        halves = b.shl(words, _WORDS([16] * _HALF)), b.and_(words, _WORDS([-(2**16)] * _HALF))
        return b.bitcast(b.shuffle_vector(*halves, _lanes(range(PANEL))), _FLOATS)

    def _reorder(self, sums: Any, order: list[int]) -> Any:
        return self.b.shuffle_vector(sums, sums, _lanes(order)) if self._is_narrow else sums

    def _spread(self, value: Any) -> Any:
        first = self.b.insert_element(_FLOATS(None), value, _INT(0))
        return self.b.shuffle_vector(first, first, _lanes([0] * PANEL))

    def _start(self, array: Any, row: int) -> Any:
        b = self.b
        offset = b.mul(b.add(self.row, self.row.type(row)), b.extract_value(array.strides, 0))
        return b.bitcast(b.gep(b.bitcast(array.data, cgutils.voidptr_t), [offset]), array.data.type)

    def _pick(self, pair: Any, side: Any) -> Any:
        return self.b.select(side, self.b.extract_value(pair, 1), self.b.extract_value(pair, 0))


def _keep_rolled(body: Any) -> None:
    """Unrolled, the loop would run out of registers."""
    module = body.module
    rule = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, rule  # LLVM knows a loop's metadata by its naming itself
    body.terminator.set_metadata("llvm.loop", loop)


def _lanes(order: Any) -> Any:
    return ir.VectorType(_INT, PANEL)(list(order))
