"""Has vLLM use its GPU model runner on a CPU, with its kernels in Triton's interpreter.

It is slow, but it is the code that the plug-in wraps on a GPU, and only it gives routed experts.
"""

import os
import sys

from testbed.amender import Amender


def claim_triton(module):
    module.HAS_TRITON = True


def store_under_any_mask(module):
    """The interpreter makes integers of a scalar condition that is combined with a vector."""
    store = module.InterpreterBuilder.create_masked_store

    def create_masked_store(builder, pointers, value, mask, *rest):
        mask.data = mask.data.astype(bool)
        return store(builder, pointers, value, mask, *rest)

    module.InterpreterBuilder.create_masked_store = create_masked_store


def schedule_as_on_a_gpu(module):
    """The scheduler then runs a step ahead of the tokens."""
    update = module.CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    module.CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


AFTER_IMPORT = {
    "vllm.platforms.cpu": schedule_as_on_a_gpu,
    "vllm.triton_utils.importing": claim_triton,
    "triton.runtime.interpreter": store_under_any_mask,
}
os.environ["TRITON_INTERPRET"] = "1"
sys.meta_path.insert(0, Amender(AFTER_IMPORT))
