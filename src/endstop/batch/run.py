"""Runs a stream of rows through an LLM, many at once, and yields their results in order."""

import asyncio
import warnings
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import Any

from endstop.async_llm import AsyncLLM
from endstop.batch.fingerprint import JobIdentity
from endstop.batch.output import output_record
from endstop.batch.row import KNOWN_COLUMNS, RawRow, parse_row
from endstop.contract.completion import Completion
from endstop.contract.errors import EndstopError, EngineError, SettingError
from endstop.contract.names import near_miss
from endstop.contract.params import SamplingParams, as_params
from endstop.contract.seeds import row_seed

_ROWS_IN_FLIGHT = 1024
_ROWS_HELD = 8 * _ROWS_IN_FLIGHT  # finished rows wait here for a slow one before them
_COLUMNS_CHECKED = 1000
_ABORTED = "The engine aborted this row. Run the same command again to do it."


@dataclass(frozen=True)
class RowResult:
    """One row's output lines, or its error."""

    place: str
    records: list[dict[str, Any]] = field(default_factory=list)
    error: EndstopError | None = None
    blames_the_job: bool = False  # the error is in the job's settings, and not in the row


class BatchRun:
    """Generates for input rows, with a bound on how many are in flight."""

    def __init__(self, llm: AsyncLLM, params: SamplingParams, identity: JobIdentity) -> None:
        self._identity = identity
        self._llm = llm
        self._params = params
        self._seed = llm.params.seed if params.seed is None else params.seed
        self._columns_seen: set[str] = set()

    async def run(self, rows: Iterable[tuple[int, RawRow]]) -> AsyncGenerator[RowResult, None]:
        """`rows` come with their numbers in the input, which their seeds depend on."""
        held: deque[asyncio.Task[RowResult]] = deque()
        slots = asyncio.Semaphore(_ROWS_IN_FLIGHT)
        try:
            for number, raw in rows:
                await slots.acquire()
                held.append(asyncio.create_task(self._run_row(number, raw)))
                held[-1].add_done_callback(lambda _: slots.release())
                while held and (held[0].done() or len(held) >= _ROWS_HELD):
                    yield await held.popleft()
            while held:
                yield await held.popleft()
        finally:
            for task in held:
                task.cancel()

    async def _run_row(self, number: int, raw: RawRow) -> RowResult:
        try:
            row = parse_row(raw)
        except EndstopError as error:
            return RowResult(raw.place, error=error)
        self._warn_of_near_misses(row.carried)
        request, has_settings = row.request, bool(row.request.params.given())
        request.escape_control_tokens |= self._identity.escapes
        if request.params.seed is None and self._seed is not None:
            request.params = as_params(request.params, seed=row_seed(self._seed, number))
        results = await self._llm.generate(request, self._params, return_exceptions=True)
        own = {"n": len(results), "fingerprint": self._identity.fingerprint(number, raw)}
        records = []
        for result in results:
            if not isinstance(result, Completion):
                blames_the_job = isinstance(result, SettingError) and not has_settings
                return RowResult(raw.place, error=result, blames_the_job=blames_the_job)
            if result.finish_reason == "abort":
                return RowResult(raw.place, error=EngineError(_ABORTED))
            result.request_index = number
            row_id = number if row.id is None else row.id
            records.append(output_record(result, row_id, row.carried, **own))
        return RowResult(raw.place, records)

    def _warn_of_near_misses(self, columns: Iterable[str]) -> None:
        """Not an error, since data sets have columns such as `choices`."""
        for column in columns:
            if column not in self._columns_seen and len(self._columns_seen) < _COLUMNS_CHECKED:
                self._columns_seen.add(column)
                if meant := near_miss(column, KNOWN_COLUMNS - {"id"}):
                    message = f"The column {column!r} is only copied. Did you mean {meant!r}?"
                    warnings.warn(message, stacklevel=2)
