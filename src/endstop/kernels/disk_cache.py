"""Where Numba keeps compiled kernels. Having no such place costs time, and is never an error."""

import hashlib
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, NullCache


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """The disk may be full, or hold another user's files."""

    def _index_key(self, *arguments: Any) -> Any:
        """Numba watches only a kernel's own file, not those of the functions that it calls."""
        return super()._index_key(*arguments), _digest_of_kernels()

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(*arguments)
        return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except OSError:
            _say_that_nothing_is_kept()


class _NoCache(NullCache):  # type: ignore[misc]
    def save_overload(self, *arguments: Any) -> None:
        _say_that_nothing_is_kept()


def cached_if_possible(kernel: Any) -> Any:
    """Numba's own `cache=True` raises at import if it finds no folder that it can write."""
    with suppress(AttributeError):  # with NUMBA_DISABLE_JIT, the kernel is a plain function
        try:
            kernel._cache = _ForgivingCache(kernel.py_func)
        except (RuntimeError, OSError):
            kernel._cache = _NoCache()
    return kernel


@cache
def _digest_of_kernels() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    sources = (each.read_bytes() for each in files if each.name.startswith(("cpu", "layout")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


@cache
def _say_that_nothing_is_kept() -> None:
    logging.getLogger("endstop").warning(
        "The CPU kernels cannot be kept on disk, so they are compiled at every start. "
        "Set NUMBA_CACHE_DIR to a folder that can be written."
    )
