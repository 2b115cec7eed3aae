"""These tests use a GPU, or else Triton's interpreter. `make test-gpu` chooses."""

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from endstop.sampling import devices
from tests.gpu.device import DEVICE, INTERPRETED, ON_GPU


def pytest_configure(config):
    if ON_GPU == INTERPRETED:
        raise pytest.UsageError("Set TRITON_INTERPRET=1 if there is no GPU, and only then.")
    # A fallback would pass every comparison.
    config.addinivalue_line("filterwarnings", "error:.*slower torch code")
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


def pytest_report_header():
    place = torch.cuda.get_device_name() if ON_GPU else "no GPU: Triton's interpreter on the CPU"
    return f"kernels run on: {place}"


@pytest.fixture(scope="session")
def kernels():
    return devices.checked_triton_kernels(DEVICE)


@pytest.fixture(autouse=True)
def bfloat16_as_on_a_gpu(monkeypatch):
    """The interpreter multiplies bfloat16 matrices as integers, and truncates where GPUs round."""
    if ON_GPU:
        return
    tl, builder = interpreter.tl, interpreter.InterpreterBuilder
    dot, cast = builder.create_dot, builder.cast_impl

    def rounding_cast(self, source, target):
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
            return interpreter.TensorHandle(bits, tl.bfloat16)
        return cast(self, source, target)

    def widened(matrix):
        if matrix.dtype.scalar != tl.bfloat16:
            return matrix
        floats = (matrix.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(floats, tl.float32)

    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )
