"""RMS normalisation in one call. For a few rows, transformers' seven calls are all overhead."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import torch

from endstop.kernels.cpu import Array, as_written, inner, serial


@serial
def normalise(x: Array, weight: Array, epsilon: float, output: Array) -> None:
    """x and output: [rows, width]."""
    for row in range(len(x)):
        normalise_row(x[row], weight, epsilon, output[row])


@inner
def normalise_row(x: Array, weight: Array, epsilon: float, output: Array) -> None:
    squares = np.float32(0)
    for i in range(len(weight)):
        squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(squares / len(weight) + epsilon))
    for i in range(len(weight)):
        output[i] = _scaled(x[i], scale, weight[i])


@as_written
def _scaled(x: np.float32, scale: np.float32, weight: np.float32) -> np.float32:
    return x * scale * weight


def _forward(weight: Array, epsilon: float, x: torch.Tensor) -> torch.Tensor:
    rows = np.ascontiguousarray(x.numpy())
    output = np.empty_like(rows)
    normalise(rows.reshape(-1, len(weight)), weight, epsilon, output.reshape(-1, len(weight)))
    return torch.from_numpy(output)


def fuse_norms(model: torch.nn.Module) -> None:
    """For Llama's form in float32. Other norms share its name, so each is tried first."""
    if any(each.dtype != torch.float32 for each in model.parameters()):
        return
    module: Any
    for module in model.modules():
        if hasattr(module, "variance_epsilon") and _has_one_input_and_one_weight(module):
            # The array shares the weight's memory, so it follows weight updates.
            weight = module.weight.detach().numpy()
            fused = partial(_forward, weight, float(module.variance_epsilon))
            if _is_the_same(module, fused, len(weight)):
                module.forward = fused


def _has_one_input_and_one_weight(module: torch.nn.Module) -> bool:
    weights = [(name, each.ndim) for name, each in module.named_parameters()]
    return weights == [("weight", 1)] and len(inspect.signature(module.forward).parameters) == 1


def _is_the_same(module: Any, fused: Any, width: int) -> bool:
    """With made-up weights, since the real ones may hide a difference."""
    generator, real = torch.Generator().manual_seed(0), module.weight.clone()
    x = (torch.randn(3, width, generator=generator) + 1) * torch.tensor([[1e-4], [1], [100]])
    try:
        module.weight.copy_(torch.randn(width, generator=generator))
        return torch.allclose(module(x), fused(x), rtol=1e-4, atol=1e-6)
    except Exception:  # it wants another shape
        return False
    finally:
        module.weight.copy_(real)
