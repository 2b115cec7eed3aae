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

from endstop.kernels.cpu import Array, Share, inner, parallel, stretch_of
from endstop.kernels.cpu_tile import PANEL, TILE, multiply_pair

_BLOCK_FLOATS = 1 << 16  # of the rows that stay in the cache while the panels pass
_FEWEST_BLOCK_ROWS = 48
_READ_AHEAD = 512  # weights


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


@parallel
def _multiply(x: Array, panels: Array, output: Array, lanes: int) -> None:
    for lane in prange(lanes):
        multiply_share(x, panels, output, np.int64(0), (np.int64(lane), lanes))


@inner
def multiply_share(
    x: Array,  # [rows, inputs]
    panels: Array,
    output: Array,  # [rows, any width]
    column: int,  # where the product begins in `output`
    share: Share,
) -> None:
    """A share is one stretch of the panels. Its two halves are read side by side."""
    (start, stop), size = stretch_of(len(panels), share), x.shape[1] * PANEL
    half = (stop - start + 1) // 2
    blocks = max(1, len(x) // max(_FEWEST_BLOCK_ROWS, _BLOCK_FLOATS // x.shape[1]))
    for block in range(blocks if len(x) else 0):
        rows = slice(*stretch_of(len(x), (block, blocks)))
        # One row keeps pace with memory. More would leave it idle, unless it reads a panel ahead.
        ahead = min(size, _READ_AHEAD) if len(x) <= TILE else size
        for one in range(start, start + half):
            two = one + half if one + half < stop else one
            pair, columns = (one * size, two * size), (column + one * PANEL, column + two * PANEL)
            rest = PANEL, pair, (pair[0] + ahead, pair[1] + ahead), output[rows], columns, False
            if panels.shape[2] == PANEL:
                multiply_pair(x[rows], panels, *rest)
            else:
                multiply_pair(x[rows], panels.view(np.float32), *rest)


def product(x: torch.Tensor, panels: Array, outputs: int) -> torch.Tensor:
    """x: [..., inputs], in float32."""
    given, width = np.ascontiguousarray(x.numpy()), len(panels) * PANEL
    output = np.empty((*given.shape[:-1], width), np.float32)
    _multiply(given.reshape(-1, given.shape[-1]), panels, output.reshape(-1, width))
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
        self.place = panels.ctypes.data, panels.shape[2]  # for a kernel that takes addresses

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
