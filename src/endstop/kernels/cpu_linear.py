"""Linear layers over weights that are packed once, at load.

BLAS packs the weights again at every call, which for a few rows costs more than the product. A
checkpoint stored in bfloat16 also keeps that width here: widening is exact, and it halves what a
decoding step must read.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from transformers.pytorch_utils import Conv1D

from endstop.kernels.cpu import Array, inner, parallel
from endstop.kernels.cpu_tile import PANEL, multiply_pair

_BLOCK_FLOATS = 1 << 16  # of the rows that stay in the cache while the panels pass
_FEWEST_BLOCK_ROWS = 48
_MOST_MATRICES = 3
_NO_PANELS = np.empty((0, 0, PANEL), np.int16)


def pack(weight: torch.Tensor) -> Array:
    """[outputs, inputs] to [panels, inputs, 16] of bfloat16, or the same of float32.

    Both are viewed as int16, so that one compiled kernel takes any mix of them.
    """
    narrow = weight.bfloat16()
    stored = narrow if torch.equal(narrow.to(weight.dtype), weight) else weight.float()
    stored = torch.nn.functional.pad(stored, (0, 0, 0, -len(weight) % PANEL))
    panels = stored.reshape(-1, PANEL, weight.shape[1]).transpose(1, 2)
    return panels.clone(memory_format=torch.contiguous_format).view(torch.int16).numpy()


def unpack(panels: Array, outputs: int) -> torch.Tensor:
    stored = torch.bfloat16 if panels.shape[2] == PANEL else torch.float32
    return torch.from_numpy(panels).view(stored).transpose(1, 2).flatten(0, 1)[:outputs].float()


def multiply(x: Array, output: Array, *matrices: Array) -> None:
    """x: [rows, inputs]. The products with up to three packed matrices go side by side."""
    _multiply(x, matrices + (_NO_PANELS,) * (_MOST_MATRICES - len(matrices)), output)


@parallel
def _multiply(x: Array, matrices: tuple[Array, ...], output: Array, lanes: int) -> None:
    for lane in prange(lanes):
        _multiply_share(x, matrices, output, np.int64(lane), lanes)


@inner
def _multiply_share(
    x: Array, matrices: tuple[Array, ...], output: Array, lane: int, lanes: int
) -> None:
    """A lane takes one stretch of each matrix's panels, and reads it from end to end."""
    blocks = max(1, len(x) // max(_FEWEST_BLOCK_ROWS, _BLOCK_FLOATS // x.shape[1]))
    for block in range(blocks if len(x) else 0):
        rows = slice(len(x) * block // blocks, len(x) * (block + 1) // blocks)
        column, size = 0, x.shape[1] * PANEL
        for panels in matrices:
            first, last = len(panels) * lane // lanes, len(panels) * (lane + 1) // lanes - 1
            for one in range(first, last + 1, 2):
                two = min(one + 1, last)
                pair = one * size, two * size
                upcoming = min(one + 2, last) * size, min(one + 3, last) * size
                columns = column + one * PANEL, column + two * PANEL
                rest = PANEL, pair, upcoming, output[rows], columns, False
                if panels.shape[2] == PANEL:
                    multiply_pair(x[rows], panels, *rest)
                else:
                    multiply_pair(x[rows], panels.view(np.float32), *rest)
            column += len(panels) * PANEL


def product(x: torch.Tensor, panels: Array, outputs: int) -> torch.Tensor:
    """x: [..., inputs], in float32."""
    given, width = np.ascontiguousarray(x.numpy()), len(panels) * PANEL
    output = np.empty((*given.shape[:-1], width), np.float32)
    multiply(given.reshape(-1, given.shape[-1]), output.reshape(-1, width), panels)
    return torch.from_numpy(np.ascontiguousarray(output[..., :outputs]))


class PackedLinear(torch.nn.Module):
    """Takes the place of a `torch.nn.Linear`, or of GPT-2's transposed `Conv1D`, on the CPU."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self._is_transposed, self._dtype = isinstance(linear, Conv1D), linear.weight.dtype
        self.out_features, self.in_features = self._turned(linear.weight).shape
        self.bias = linear.bias
        self.set_panels(self.panels_of(linear.weight.detach()))

    def panels_of(self, weight: torch.Tensor) -> Array:
        return pack(self._turned(weight).to("cpu", self._dtype))

    def set_panels(self, panels: Array) -> None:
        self.panels = panels

    @property
    def weight(self) -> torch.Tensor:
        return self._turned(unpack(self.panels, self.out_features)).to(self._dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            return self.forward(x.float()).to(x.dtype)
        output = product(x, self.panels, self.out_features)
        return output if self.bias is None else output.add_(self.bias)

    __call__ = forward  # it has no hooks, and a step makes hundreds of these calls

    def _turned(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.T if self._is_transposed else weight


def pack_linears(module: torch.nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) in (torch.nn.Linear, Conv1D):
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)
