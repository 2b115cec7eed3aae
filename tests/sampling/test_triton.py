"""A few seconds of Triton without a GPU. `make test-gpu` has the full checks."""

import os
import subprocess
import sys

import pytest
import torch

from endstop.engine.attention import GatheredAttention
from endstop.engine.cuda_attention import gpu_attention
from endstop.sampling import devices

pytest.importorskip("triton")

CPU = torch.device("cpu")
START_UP = """
import torch
from endstop.engine.cuda_attention import TritonAttention, gpu_attention
from endstop.sampling import devices

assert devices.checked_triton_kernels(torch.device("cpu")) is not devices.FALLBACK
assert gpu_attention(torch.device("cpu"), torch.float32) is TritonAttention
"""


def test_the_checks_at_start_up_pass_in_the_interpreter():
    """In another process, since Triton chooses the interpreter as it is imported."""
    command, environment = [sys.executable, "-c", START_UP], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]


def test_a_wrong_kernel_is_caught_at_start_up(monkeypatch):
    from endstop.kernels import cuda_sample

    monkeypatch.setattr(cuda_sample, "sample_rows", lambda *tensors: None)
    with pytest.warns(UserWarning, match="sampled .* and the reference"):
        assert devices.checked_triton_kernels(CPU) is devices.FALLBACK


def test_without_triton_torch_attends(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "endstop.kernels.cuda_attention", raising=False)
    monkeypatch.delattr("endstop.kernels.cuda_attention", raising=False)
    with pytest.warns(UserWarning, match="ModuleNotFoundError.*triton"):
        assert gpu_attention.__wrapped__(CPU, torch.float32) is GatheredAttention
