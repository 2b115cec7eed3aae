"""What an LLM does in a forked child, which has its parent's objects but none of its threads."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from endstop.contract.errors import EngineError

_T = TypeVar("_T")

_openmp_users: set[str] = set()  # the libraries that may have run OpenMP before a fork
_methods: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def call_in_child(method: Any) -> None:
    """Call a bound method after each fork, for as long as its object lives."""
    _methods[method.__self__] = method.__func__


def never_free(*inherited: object) -> None:
    """Not even at exit. A connection that is freed takes itself off its event loop's epoll set,
    which the parent shares, and the parent would then wait on it for ever."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def refuse(backend: str) -> NoReturn:
    raise EngineError(
        f"The {backend} backend runs its engine in the parent process, and a forked child cannot "
        "use it. Start the child with multiprocessing's 'spawn', or serve the model and give a url."
    )


def open_embedded_engine(open_it: Callable[[], _T]) -> _T:
    """GNU OpenMP's threads do not survive a fork, and it would wait for them for ever."""
    if "numba" in _openmp_users:  # which would end the process
        raise EngineError(
            "The local backend cannot start in a forked child of a process that has run it. "
            "Start the child with multiprocessing's 'spawn'."
        )
    if "torch" not in _openmp_users or sys.modules["torch"].cuda.is_initialized():
        return open_it()
    with ThreadPoolExecutor(1) as pool:  # a new thread gets OpenMP threads of its own
        return pool.submit(open_it).result()


def _after_fork() -> None:
    if sys.modules.get("torch"):
        _openmp_users.add("torch")
    with suppress(KeyError, AttributeError, ValueError):  # it has run no parallel kernel
        if sys.modules["numba"].threading_layer() == "omp":
            _openmp_users.add("numba")
    for owner, function in list(_methods.items()):
        function(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
