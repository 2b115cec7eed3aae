"""Warnings about a chat, which the server also passes on to its client."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from endstop.contract.errors import ChatWarning

_collected: ContextVar[list[str] | None] = ContextVar("chat warnings", default=None)


def warn(message: str) -> None:
    """Python remembers each distinct message, so they should not quote users' text."""
    if (collected := _collected.get()) is not None and message not in collected:
        collected.append(message)
    warnings.warn(message, ChatWarning, stacklevel=2)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """The warnings that this thread gives meanwhile."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
