"""Python's garbage collector, set for a command that has thousands of requests in flight.

The settings are the whole process's, so only a command may change them, and never the library.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A request holds hundreds of objects, which reference counts free at its end. At Python's
# (700, 10, 10), each is walked two or three times before that, and one large body sets off several
# full collections in a row, which hold the GIL.
_THRESHOLDS = 50_000, 4, 4


@contextmanager
def rare_collections() -> Iterator[None]:
    """Enter it once the model is loaded."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*_THRESHOLDS)
    gc.freeze()  # or each full collection walks all of torch and the vocabulary
    try:
        yield
    finally:
        gc.unfreeze()  # or Triton reports its objects as leaks at exit
        gc.set_threshold(*thresholds)
