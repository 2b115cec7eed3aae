"""Makes the real launches compile for a GPU that is not there, and prints what each took.

python -m tests.gpu.compile_for_gpu, with TRITON_INTERPRET unset.
"""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from endstop.engine.cuda_attention import TritonAttention
from endstop.kernels import cuda_finish, cuda_sample
from tests.gpu.steps import random_step

# Between them they give each integer argument the value 1, a multiple of 16, and another.
EXTENTS = [[(0, 1)], [(0, 16)], [(255, 256), (3, 8)], [(4095, 4096), (600, 603)]]
LAYERS = {
    "float32, 12 and 6": (torch.float32, (2, 2, 12, 6), {"softcap": 2.0, "sinks": True}),
    "float32, 256": (torch.float32, (2, 1, 256, 256), {}),
    "bfloat16, 128": (torch.bfloat16, (8, 2, 128, 128), {"sinks": True}),
    "bfloat16, 256": (torch.bfloat16, (2, 1, 256, 256), {"softcap": 50.0}),
    "float16, 192 and 128": (torch.float16, (2, 2, 192, 128), {}),
}


def sample():
    for size in (1, 5003, 151_936):
        logits, settings = torch.empty(2, size), torch.empty(2, 8, dtype=torch.float64)
        cuda_sample.sample_rows(logits[1:], logits[:0], settings, settings.new_empty(2, 6))


def finish():
    types = [torch.int64] * 2 + [torch.int32] * 3 + [torch.uint8, torch.int32]
    cuda_finish.judge_runs(*(torch.empty(1, dtype=each) for each in types))


def attend(dtype, shape, options):
    for seed, extents in enumerate(EXTENTS):
        window = [1, 16, 7, None][seed]
        random_step(extents, dtype, shape, window, **options, seed=seed).run(TritonAttention)


def binaries_of(work, *arguments, capability=90):
    """Each distinct binary that `work` would launch."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # binaries are cached by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    found, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        binary = run(self, *args, warmup=True, **kwargs)
        found[binary.hash] = binary

    triton.JITFunction.run = compile_only
    try:
        work(*arguments)
    finally:
        triton.JITFunction.run = run
    return list(found.values())


def facts(binary):
    return {
        "kernel": binary.name,
        "cubin_bytes": len(binary.asm["cubin"]),
        "shared_bytes": binary.metadata.shared,
        "uses_tf32": ".tf32" in binary.asm["ptx"],
    }


if __name__ == "__main__":
    binaries = {"sample": binaries_of(sample), "finish": binaries_of(finish)}
    binaries |= {name: binaries_of(attend, *layer) for name, layer in LAYERS.items()}
    print(json.dumps({name: list(map(facts, each)) for name, each in binaries.items()}))
