"""Triton without a GPU. Its interpreter must be chosen before it is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from endstop.sampling import devices

triton = pytest.importorskip("triton")


def test_the_kernels_equal_the_reference_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_kernels.py")]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


def test_the_kernels_compile_for_sm_90():
    from triton.backends.compiler import GPUTarget

    from endstop.kernels import cuda

    kernels = {
        cuda.sample_kernel: "*fp32 *fp32 *fp64 *fp64 i32 i32 i32 constexpr",
        cuda.finish_kernel: "*i64 *i64 *i32 *i32 *i32 *u8 *i32",
    }
    for kernel, types in kernels.items():
        signature = dict(zip(kernel.arg_names, types.split(), strict=True))
        constants = {"block": cuda.BLOCK} if "block" in signature else {}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"]


def test_a_wrong_kernel_is_caught_at_start_up(monkeypatch):
    from endstop.kernels import cuda

    monkeypatch.setattr(cuda, "sample_rows", lambda *tensors: None)
    with pytest.warns(UserWarning, match="sampled .* and the reference"):
        assert devices.checked_triton_kernels(torch.device("cpu")) is devices.FALLBACK
