"""A worker's restart, which its router does not show."""

import time
from contextlib import ExitStack

from endstop import LLM
from testbed.launch import free_port, serve
from tests.engines.behaviours import script, write_changed_weights


def test_vllm_0_25_gets_its_weights_again_behind_a_router(probe_folder, tmp_path):
    def worker():
        return serve("vllm-0.25", probe_folder, port, log=tmp_path / "log")

    def made():
        [done] = llm.generate(script("aa"), max_tokens=2, return_exceptions=True)
        return not isinstance(done, Exception) and (done.text, done.weight_versions)

    port, expected = free_port(), ("bb", [{"version": "new", "start": 0, "end": 2}])
    write_changed_weights(probe_folder, tmp_path / "new")
    with ExitStack() as stack:
        with worker() as url:
            router = serve("vllm-router", probe_folder, None, [url], tmp_path / "router")
            llm = stack.enter_context(LLM(probe_folder, "vllm", stack.enter_context(router)))
            llm.update_weights(tmp_path / "new", "new")
            time.sleep(6)  # idle connections close, as during a training step
            assert made() == expected
        with worker():
            deadline = time.monotonic() + 180  # until the router has seen that it is back
            while not (after := made()) and time.monotonic() < deadline:
                time.sleep(1)
            assert after == expected
