"""`endstop generate --input`: which rows are missing, who runs them, and where they go."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, aclosing, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import typer

from endstop.async_llm import AsyncLLM
from endstop.batch.counted_input import CountedInput
from endstop.batch.job import Job
from endstop.batch.journal import Journal
from endstop.batch.on_ray import RayOptions, run_on_ray
from endstop.batch.output import json_line
from endstop.batch.output_file import open_journal, without_other_outputs, without_output
from endstop.batch.preflight import check_rows, warn_of_repeated_ids
from endstop.batch.row import ColumnError, RawRow
from endstop.batch.run import BatchRun, RowResult
from endstop.batch.shards import find_shards, listed
from endstop.cli import terminal
from endstop.cli.collector import rare_collections
from endstop.cli.event_loop import run_on_fastest_loop
from endstop.cli.tally import Tally
from endstop.contract.errors import InputError

_STANDARD_STREAM = Path("-")
_NAME_A_COLUMN = (
    "Name the prompt's column with --chat-column, or with --prompt-column for raw text."
)


@dataclass(frozen=True)
class JobFiles:
    """Where `endstop generate --input` reads and writes."""

    inputs: Sequence[Path]  # files, folders and globs
    output: Path | None
    overwrite: bool
    encoding: str | None

    @property
    def resumable_output(self) -> Path | None:
        """`None` for an output that cannot be read back, such as a pipe."""
        path = self.output
        return None if path is None or _is_a_stream(path) or path.parent == Path("/dev") else path


def generate_file(
    job: Job, files: JobFiles, ray: RayOptions | None, first_reading: dict[str, Any] | None = None
) -> None:
    """`first_reading` is the LLM's arguments under `Config.first_reading`, where they differ."""
    name = listed(files.inputs)
    with ExitStack() as stack:
        counted = _read_input(job, files, stack)
        try:
            journal, path = None, files.resumable_output
            if path:
                journal = stack.enter_context(open_journal(path, len(counted), files.overwrite))
                if first_reading and journal.done_count:
                    job = _as_begun(job, first_reading, journal, counted)
                for number, raw in () if journal.is_empty else counted.rows():
                    journal.check(number, job.fingerprint(number, raw))
                _refuse_if_changed(name, counted)
                journal.drop_torn_end()
            tally = Tally(len(counted), journal.done_count if journal else 0)
            missing = (row for row in counted.rows() if not (journal and journal.has(row[0])))
            with nullcontext(None) if journal else _stream(files.output) as stream:

                def keep(result: RowResult) -> None:
                    if result.error and result.blames_the_job:
                        raise result.error
                    if journal and result.records:
                        journal.append(result.records)
                    elif stream:
                        stream.write("".join(map(json_line, result.records)))
                        stream.flush()
                    tally.add(result)

                with tally.shown():
                    if tally.left:
                        _run(job, ray, missing, tally, keep)
            stack.close()
        except OSError as error:
            raise InputError(
                f"Cannot write {files.output or 'stdout'}: {error.strerror or error}. "
                "Run the same command again to go on."
            ) from None
    counted.look_for_changes()
    _refuse_if_changed(name, counted)
    if counted.has_grown:
        terminal.report(
            f"warning: {name} grew while the job ran. "
            f"Run the same command again for the rows after the first {len(counted):,}."
        )
    if tally.failed:
        raise typer.Exit(terminal.EXIT_SOME_FAILED)


def _read_input(job: Job, files: JobFiles, stack: ExitStack) -> CountedInput:
    """Reading it all first finds a broken file before the model loads."""
    shards = find_shards(files.inputs)
    if output := files.resumable_output:
        shards = without_output(shards, files.inputs, output)
    shards = without_other_outputs(shards, files.inputs)
    if len(shards) > 1:
        terminal.report(f"Reading {len(shards):,} files: {listed(shards)}")
    sources = {shard: stack.enter_context(rereadable(shard)) for shard in shards}
    try:
        counted = CountedInput(sources, files.encoding, job.layout.key_columns)
        check_rows(job, (raw for _, raw in counted.rows()))
    except ColumnError as error:
        is_told = job.layout.names or job.layout.system_column or "--chat-column" in str(error)
        raise error if is_told else ColumnError(f"{error} {_NAME_A_COLUMN}") from None
    if not counted:
        raise InputError(f"{listed(files.inputs)} has no rows.")
    warn_of_repeated_ids(job, counted)
    return counted


def _as_begun(
    job: Job, first_reading: dict[str, Any], journal: Journal, counted: CountedInput
) -> Job:
    """An output's rows all come from one reading of the config."""
    earlier = replace(job, llm_arguments=first_reading)
    with suppress(InputError, StopIteration):
        number, raw = next(row for row in counted.rows() if journal.has(row[0]))
        journal.check(number, earlier.fingerprint(number, raw))
        if earlier.fingerprint(number, raw) != job.fingerprint(number, raw):
            terminal.report(
                "warning: This job was begun without its config's tokenizer block and its "
                "backend's logprob mode, and goes on so. --overwrite starts anew with them."
            )
            return earlier
    return job


def _refuse_if_changed(name: str, counted: CountedInput) -> None:
    if counted.change:
        raise InputError(
            f"{name} changed while the job ran: {counted.change}. The rows that are done are of "
            "the input as it was. Run the same command again, or start anew with --overwrite."
        )


def _run(
    job: Job,
    ray: RayOptions | None,
    rows: Iterable[tuple[int, RawRow]],
    tally: Tally,
    keep: Callable[[RowResult], None],
) -> None:
    async def here(llm: AsyncLLM) -> None:
        batch = BatchRun(llm, job)
        async with llm, aclosing(batch.run(rows)) as results:
            await batch.start()
            tally.start_clock()
            with rare_collections():
                async for result in results:
                    keep(result)

    if ray is None:
        run_on_fastest_loop(here(AsyncLLM(**job.llm_arguments)))
        return
    with closing(run_on_ray(ray, job, rows, tally.left)) as results:
        for result in results:
            keep(result)


def _is_a_stream(path: Path) -> bool:
    return path == _STANDARD_STREAM or path.is_fifo() or path.is_char_device()


@contextmanager
def _stream(path: Path | None) -> Iterator[Any]:
    if path is None or path == _STANDARD_STREAM:
        yield sys.stdout
        return
    with path.open("a", encoding="utf-8", newline="\n") as file:
        yield file


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """The path, or a copy of what a pipe holds."""
    if not _is_a_stream(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        piped = nullcontext(sys.stdin.buffer) if path == _STANDARD_STREAM else path.open("rb")
        with piped as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy
