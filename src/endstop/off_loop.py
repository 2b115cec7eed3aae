"""Keeps one large request from holding up the event loop, which carries every other stream."""

import asyncio
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

# In bytes of a body, characters or items. Up to here, work takes a few milliseconds.
LARGE = 1 << 12
# Few, since each competes with the loop and the embedded engine for the GIL.
_THREADS = 4
_pools: dict[int, ThreadPoolExecutor] = {}  # by process, since threads do not survive a fork


async def off_loop(work: Callable[[], _T], size: int = LARGE) -> _T:
    """Do the work in a thread, unless it is so small that handing it over would cost more."""
    if size < LARGE:
        return work()
    if os.getpid() not in _pools:
        _pools[os.getpid()] = ThreadPoolExecutor(_THREADS, "endstop-worker")
    try:
        done = _pools[os.getpid()].submit(work)
    except RuntimeError:  # the main thread has ended, and Python has shut its pools down
        return work()
    return await asyncio.wrap_future(done)


def size_of(*values: object, most: int = LARGE) -> int:
    """Roughly how many characters and items they hold. It stops counting at `most`."""
    size, pending = 0, list(values)
    while pending and size < most:
        value = pending.pop()
        if isinstance(value, str | list | tuple | Mapping):
            size += len(value)
            if size < most and value and not isinstance(value, str):
                items = value.values() if isinstance(value, Mapping) else value
                if isinstance(value, Mapping) or not isinstance(value[0], int):  # not token ids
                    pending += items
    return size
