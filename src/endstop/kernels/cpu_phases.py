"""Work in phases within one launch: a phase's shares begin once all of the last one's are done.

Waking a pool's threads can take longer than a small matrix product. Here they stay awake. A lane
takes a share only when it can begin, so no lane waits for one that is not running.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from endstop.kernels.cpu import Array, inner

_TAKEN, _DONE, PROGRESS_WIDTH = range(3)  # `progress` counts shares, and begins as zeros in int64
_SPINS = 4096  # before another thread is offered the core


@inner
def take_share(progress: Array, phases: int, shares: int) -> int:
    """`phase * shares + share`, or -1 once all are taken."""
    spins = 0
    while True:
        taken = _load(progress, _TAKEN)
        if taken == phases * shares:
            return -1
        is_ready = _load(progress, _DONE) >= taken - taken % shares
        if is_ready and _replace(progress, _TAKEN, taken, taken + 1):
            return taken
        spins += 1
        if spins % _SPINS == 0:
            _yield_core()


@inner
def finish_share(progress: Array) -> None:
    done = _load(progress, _DONE)
    while not _replace(progress, _DONE, done, done + 1):
        done = _load(progress, _DONE)


@intrinsic
def _yield_core(context: Any) -> Any:
    def build(context: Any, builder: Any, *call: Any) -> None:
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return numba.void(), build


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def _load(context: Any, counters: Any, place: Any) -> Any:
    def build(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load_atomic(_address(context, builder, *call), "acquire", 8)

    return numba.int64(counters, numba.intp), build


@intrinsic
def _replace(context: Any, counters: Any, place: Any, old: Any, new: Any) -> Any:
    """An atomic compare-and-swap. Whoever sees the new value sees this lane's earlier writes."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(address, *arguments[2:], "seq_cst"), 1)

    return numba.boolean(counters, numba.intp, numba.int64, numba.int64), build
