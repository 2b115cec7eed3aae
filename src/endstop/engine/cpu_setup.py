"""Puts a packed runner on the CPU's kernels, which are faster than torch's and batch-invariant."""

import re
import warnings
from collections.abc import Callable
from functools import partial

import torch
from transformers.activations import ACT2CLS

from endstop.engine import cpu_attention
from endstop.engine.fused_llama import FusedLlama, can_fuse
from endstop.engine.model import Model
from endstop.engine.packed_runner import NotPackableError, PackedRunner
from endstop.engine.trial import Trial
from endstop.kernels.cpu_linear import pack_linears
from endstop.kernels.cpu_norm import fuse_norms

_ACTIVATIONS = {each[0] if isinstance(each, tuple) else each for each in ACT2CLS.values()}


def use_cpu_kernels(runner: PackedRunner, model: Model, trial: Trial) -> None:
    is_dense = not any(re.search("experts|moe", name) for name, _ in model.named_modules())
    is_invariant = is_dense and model.dtype in cpu_attention.DTYPES
    pack_linears(model)
    fuse_norms(model)
    if model.dtype in cpu_attention.DTYPES:
        runner.attention = cpu_attention.CpuAttention
    if is_invariant:
        _activate_row_by_row(model)
    if problem := trial.problem_of(runner):
        warnings.warn(f"The CPU kernels do not work for this model: {problem}", stacklevel=2)
        raise NotPackableError("the CPU kernels do not work for it")
    if can_fuse(model):
        runner.fused = FusedLlama(model, runner.caches)
        if problem := trial.problem_of(runner):
            runner.fused = None
            warnings.warn(
                f"The fused forward pass does not work, so the model's slower one runs: {problem}",
                stacklevel=2,
            )
    runner.is_batch_invariant = is_invariant and trial.is_batch_invariant(runner)
    if is_invariant and not runner.is_batch_invariant:
        warnings.warn(
            "This model has a layer that is not batch-invariant, so the last bits of a logprob "
            "can differ between batches, and from score's.",
            stacklevel=2,
        )


def _activate_row_by_row(model: Model) -> None:
    """torch computes a tensor's last few elements with other code, which rounds differently."""
    for module in model.modules():
        if type(module) in _ACTIVATIONS:
            module.forward = partial(_row_by_row, module.forward)


def _row_by_row(forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    if not x.numel():
        return x
    return torch.stack([forward(row) for row in x.flatten(0, -2)]).view(x.shape)
