"""The limit on open files, which is often lower than our number of connections."""

import sys
from contextlib import suppress

_WANTED = (65_536, 10_240)  # macOS allows no more than the second


def raise_open_file_limit() -> None:
    """Raises this process's soft limit, within its hard one."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return
