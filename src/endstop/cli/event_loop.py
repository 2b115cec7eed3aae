"""The event loop of a command that has thousands of requests in flight."""

import asyncio
from collections.abc import Coroutine
from typing import Any


def run_on_fastest_loop(main: Coroutine[Any, Any, None]) -> None:
    """`asyncio.run`, on uvloop if that is installed."""
    try:
        from uvloop import new_event_loop
    except ImportError:
        from asyncio import new_event_loop  # type: ignore[assignment]
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(main)
