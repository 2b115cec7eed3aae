"""What the interpreter cannot show, from the binaries for sm_90."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.compile_for_gpu import LAYERS
from tests.gpu.device import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="the other tests compile for this GPU")


@pytest.fixture(scope="module")
def binaries():
    """In another process, since Triton chooses the interpreter as it is imported."""
    command = [sys.executable, "-m", "tests.gpu.compile_for_gpu"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", ["sample", "finish"])
def test_one_binary_serves_every_vocabulary(binaries, name):
    [binary] = binaries[name]
    assert binary["cubin_bytes"]


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_compiles_once_for_decode_and_once_for_prefill(binaries, layer):
    kernels = [binary["kernel"] for binary in binaries[layer]]
    assert 1 <= kernels.count("attend_kernel") == kernels.count("merge_kernel") <= 2


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_fits_a_small_card_and_keeps_float32_exact(binaries, layer):
    assert max(binary["shared_bytes"] for binary in binaries[layer]) <= 99 << 10
    assert not any(binary["uses_tf32"] for binary in binaries[layer])
