"""A float32 matrix product over weights packed once, at load.

BLAS packs the weights again at every call, which for a few rows costs more than the product. A
checkpoint stored in bfloat16 also keeps that width here: widening is exact, and it halves what a
decoding step must read. A row's result does not depend on the other rows.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange
from numba.core import cgutils
from numba.extending import intrinsic

from endstop.kernels.cpu import Array, parallel, serial

PANEL = 16  # outputs computed together
_TILE = 6  # rows computed together: 12 AVX2 accumulators, which leaves registers for the operands
_ROW_BLOCK = 96  # rows that stay in the cache while the panels pass
_READ_AHEAD = 128  # inputs, or at least 4 KiB: the CPU's own prefetcher stops at each page's end


def pack(weight: torch.Tensor) -> Array:
    """[outputs, inputs] to [panels, inputs, PANEL], in float32 or as bfloat16's bits."""
    narrow = weight.bfloat16()
    packed = (
        narrow.view(torch.int16) if torch.equal(narrow.to(weight.dtype), weight) else weight.float()
    )
    packed = torch.nn.functional.pad(packed, (0, 0, 0, -len(weight) % PANEL))
    return packed.view(-1, PANEL, weight.shape[1]).transpose(1, 2).contiguous().numpy()


def unpack(panels: Array, outputs: int) -> torch.Tensor:
    weight = torch.from_numpy(panels).transpose(1, 2).flatten(0, 1)[:outputs]
    return weight.view(torch.bfloat16).float() if weight.dtype == torch.int16 else weight


@parallel
def multiply(x: Array, panels: Array, output: Array) -> None:
    """x: [rows, inputs]. output: [rows, panels * PANEL]."""
    for first in range(0, len(x), _ROW_BLOCK):
        for panel in prange(len(panels)):
            _multiply_panel(x, panels, output, first, min(len(x), first + _ROW_BLOCK), panel)


@serial
def _multiply_panel(
    x: Array, panels: Array, output: Array, row: int, stop: int, panel: int
) -> None:
    while row < stop:
        left = stop - row
        count = 4 if left in (7, 8) else min(left, _TILE)  # tiles of 1 or 2 rows are slow
        _tile(x, panels, output, row, count, panel)
        row += count


@intrinsic
def _tile(context: Any, x: Any, panels: Any, output: Any, row: Any, count: Any, panel: Any) -> Any:
    """Written as LLVM IR, since Numba's own loops would not keep the sums in registers."""
    index = numba.intp

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, panels, output = [
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], arguments, strict=False)
        ]
        first_row, row_count, panel_number = arguments[3:]
        for rows in range(1, _TILE + 1):
            with builder.if_then(builder.icmp_signed("==", row_count, row_count.type(rows))):
                _build_tile(builder, x, panels, output, first_row, rows, panel_number)

    return numba.void(x, panels, output, index, index, index), build


def _build_tile(
    b: Any, x: Any, panels: Any, output: Any, first: Any, rows: int, panel: Any
) -> None:
    size, lane = first.type, ir.IntType(32)
    floats, words = ir.VectorType(ir.FloatType(), PANEL), ir.VectorType(lane, PANEL)
    stored = ir.VectorType(panels.data.type.pointee, PANEL)
    fused = cgutils.get_or_insert_function(
        b.module, ir.FunctionType(floats, [floats] * 3), f"llvm.fmuladd.v{PANEL}f32"
    )
    prefetch = cgutils.get_or_insert_function(
        b.module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[lane] * 3]), "llvm.prefetch"
    )
    inputs, width = b.extract_value(x.shape, 1), b.extract_value(output.shape, 1)
    weights = b.gep(b.bitcast(panels.data, stored.as_pointer()), [b.mul(panel, inputs)])
    numbers = [b.add(first, size(row)) for row in range(rows)]
    starts = [b.gep(x.data, [b.mul(number, inputs)]) for number in numbers]
    sums = [cgutils.alloca_once(b, floats) for _ in numbers]
    for total in sums:
        b.store(floats(None), total)
    with cgutils.for_range(b, inputs) as loop:
        ahead = b.gep(weights, [b.add(loop.index, size(_READ_AHEAD))])
        b.call(prefetch, [b.bitcast(ahead, cgutils.voidptr_t), lane(0), lane(3), lane(1)])
        weight = b.load(b.gep(weights, [loop.index]), align=2)
        if isinstance(stored.element, ir.IntType):
            weight = b.bitcast(b.shl(b.zext(weight, words), words([16] * PANEL)), floats)
        for start, total in zip(starts, sums, strict=True):
            value = b.insert_element(floats(None), b.load(b.gep(start, [loop.index])), lane(0))
            spread = b.shuffle_vector(value, value, words(None))
            b.store(b.call(fused, [spread, weight, b.load(total)]), total)
    for number, total in zip(numbers, sums, strict=True):
        place = b.gep(output.data, [b.add(b.mul(number, width), b.mul(panel, size(PANEL)))])
        b.store(b.load(total), b.bitcast(place, floats.as_pointer()), align=4)


class PackedLinear(torch.nn.Module):
    """Takes the place of a `torch.nn.Linear` on the CPU."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias
        self._is_plain = linear.bias is None and not self.out_features % PANEL
        self._dtype = linear.weight.dtype
        self.set_panels(self.panels_of(linear.weight.detach()))

    def panels_of(self, weight: torch.Tensor) -> Array:
        return pack(weight.to("cpu", self._dtype))

    def set_panels(self, panels: Array) -> None:
        self._panels = panels

    @property
    def weight(self) -> torch.Tensor:
        return unpack(self._panels, self.out_features).to(self._dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            return self.forward(x.float()).to(x.dtype)
        given, width = np.ascontiguousarray(x.numpy()), len(self._panels) * PANEL
        output = np.empty((*given.shape[:-1], width), np.float32)
        multiply(given.reshape(-1, self.in_features), self._panels, output.reshape(-1, width))
        if self._is_plain:
            return torch.from_numpy(output)
        result = torch.from_numpy(output[..., : self.out_features])
        return result.contiguous() if self.bias is None else result + self.bias

    __call__ = forward  # it has no hooks, and a step makes hundreds of these calls


def pack_linears(module: torch.nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is torch.nn.Linear:
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)
