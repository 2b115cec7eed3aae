"""A trainer's own push of weights, on older engines and behind their routers."""

from contextlib import ExitStack

import pytest

from endstop import LLM
from testbed.launch import DEFAULT_WORKERS, family_of, serve
from tests.engines.behaviours import check_pause_and_update, pusher


@pytest.mark.parametrize("router", ["vllm-router", "sglang-router"])
def test_alone_and_behind_a_router(router, probe_folder, tmp_path):
    engine = DEFAULT_WORKERS[router]
    with ExitStack() as stack:
        worker = stack.enter_context(serve(engine, probe_folder, log=tmp_path / "log"))
        routed = stack.enter_context(
            serve(router, probe_folder, None, [worker], tmp_path / "router")
        )
        for url in (routed, worker):
            with LLM(probe_folder, family_of(engine), url) as llm:
                check_pause_and_update(llm, probe_folder, pusher(family_of(engine), worker))
