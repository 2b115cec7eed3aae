"""Work in phases within one launch: a phase's shares begin once all of the last one's are done.

Waking a pool's threads can take longer than a small matrix product. Here they stay awake. A lane
takes a share only when it can begin, so the work never waits for a lane that has none, and it gets
done even if the lanes run one after another.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from endstop.kernels.cpu import Array, inner

_TAKEN, _DONE = range(2)
_SPINS = 4096  # before another thread is offered the core


def new_progress(phases: int) -> Array:
    """How many of each phase's shares have been taken, and how many are done."""
    return np.zeros((2, phases), np.int64)


@inner
def take_share(progress: Array, first_phase: int, shares: int) -> tuple[int, int]:
    """The next phase that has a share left, and that share. At the end, both are -1."""
    for phase in range(first_phase, progress.shape[1]):
        share = _increment(progress[_TAKEN], phase)
        if share < shares:
            return phase, share
        spins = 0
        while _load(progress[_DONE], phase) < shares:
            spins += 1
            if spins % _SPINS == 0:
                _yield_core()
    return -1, -1


@inner
def finish_share(progress: Array, phase: int) -> None:
    _increment(progress[_DONE], phase)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def _load(context: Any, counters: Any, place: Any) -> Any:
    def build(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load_atomic(_address(context, builder, *call), "acquire", 8)

    return numba.int64(counters, numba.intp), build


@intrinsic
def _increment(context: Any, counters: Any, place: Any) -> Any:
    """Atomic, and returns the old count. Whoever sees the new one sees this lane's writes."""

    def build(context: Any, builder: Any, *call: Any) -> Any:
        address = _address(context, builder, *call)
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "seq_cst")

    return numba.int64(counters, numba.intp), build


@intrinsic
def _yield_core(context: Any) -> Any:
    def build(context: Any, builder: Any, *call: Any) -> None:
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return numba.void(), build
