"""A limit on one thread's CPU time, for work whose cost a request chooses."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The engine takes the GIL back after every tensor operation, and would wait 5 ms each time for a
# busy thread. So long work hands it over far more often than that.
_UNSHARED_SECONDS, _TURN_SECONDS = 0.005, 0.0005


class OverBudgetError(Exception):
    """The work was given up."""


class _Budget:
    def __init__(self, seconds: float) -> None:
        self.deadline = time.thread_time() + seconds
        self.turn_ends = time.perf_counter() + _UNSHARED_SECONDS


_current: ContextVar[_Budget] = ContextVar("schema budget")


@contextmanager
def cpu_budget(seconds: float) -> Iterator[None]:
    token = _current.set(_Budget(seconds))
    try:
        yield
    finally:
        _current.reset(token)


def seconds_left() -> float:
    return max(0.0, _current.get().deadline - time.thread_time())


def check_budget() -> None:
    """Every loop that a schema or a text can make long calls this."""
    budget = _current.get()
    if time.perf_counter() > budget.turn_ends:
        if not seconds_left():
            raise OverBudgetError
        time.sleep(0)
        budget.turn_ends = time.perf_counter() + _TURN_SECONDS
