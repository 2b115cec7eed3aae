"""Where Triton keeps compiled kernels."""

import os
import tempfile
from contextlib import suppress
from functools import cache


@cache
def give_triton_a_folder() -> object:
    """Triton cannot compile without one. A temporary one lasts while this result is cached."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    usual = os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
    with suppress(OSError):
        os.makedirs(usual, exist_ok=True)
    if os.access(usual, os.W_OK):
        return None
    temporary = tempfile.TemporaryDirectory(prefix="endstop-triton-")
    os.environ["TRITON_CACHE_DIR"] = temporary.name
    return temporary
