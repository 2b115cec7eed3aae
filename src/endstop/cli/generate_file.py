"""`endstop generate --input`: which rows are missing, who runs them, and where they go."""

import asyncio
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, aclosing, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from endstop.async_llm import AsyncLLM
from endstop.batch.counted_input import CountedInput
from endstop.batch.fingerprint import JobIdentity
from endstop.batch.journal import Journal
from endstop.batch.on_ray import RayOptions, run_on_ray
from endstop.batch.output import json_line
from endstop.batch.row import RawRow
from endstop.batch.run import BatchRun, RowResult
from endstop.cli import terminal
from endstop.cli.tally import Tally
from endstop.contract.errors import InputError
from endstop.contract.params import SamplingParams

_STANDARD_STREAM = Path("-")


@dataclass(frozen=True)
class FileJob:
    """All that `endstop generate --input` was given."""

    llm_arguments: dict[str, Any]
    params: SamplingParams
    input_path: Path
    output_path: Path | None
    overwrite: bool
    encoding: str | None
    ray: RayOptions | None
    escapes: bool = False


def generate_file(job: FileJob) -> None:
    identity = JobIdentity.of(job.llm_arguments, job.params, job.escapes)
    with ExitStack() as stack:
        source = stack.enter_context(rereadable(job.input_path))
        # Reading it all first finds a broken file before the model loads.
        counted = CountedInput(source, job.encoding)
        if not (total := len(counted)):
            raise InputError(f"{job.input_path} has no rows.")
        try:
            journal = stack.enter_context(_journal(job, source, total))
            if journal:
                for number, raw in () if journal.is_empty else counted.rows():
                    journal.check(number, identity.fingerprint(number, raw))
                _refuse_if_changed(job, counted)
                journal.drop_torn_end()
            tally = Tally(job.input_path, total, journal.done_count if journal else 0)
            missing = (row for row in counted.rows() if not (journal and journal.has(row[0])))
            with nullcontext(None) if journal else _stream(job.output_path) as stream:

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
                        _run(job, identity, missing, tally, keep)
            stack.close()
        except OSError as error:
            raise InputError(
                f"Cannot write {job.output_path or 'stdout'}: {error.strerror or error}. "
                "Run the same command again to go on."
            ) from None
    counted.look_for_changes()
    _refuse_if_changed(job, counted)
    if counted.has_grown:
        terminal.report(
            f"warning: {job.input_path} grew while the job ran. "
            f"Run the same command again for the rows after the first {total:,}."
        )
    if tally.failed:
        raise typer.Exit(terminal.EXIT_SOME_FAILED)


def _refuse_if_changed(job: FileJob, counted: CountedInput) -> None:
    if counted.change:
        raise InputError(
            f"{job.input_path} changed while the job ran: {counted.change}. The rows that are done "
            "are of the file as it was. Run the same command again, or start anew with --overwrite."
        )


def _run(
    job: FileJob,
    identity: JobIdentity,
    rows: Iterable[tuple[int, RawRow]],
    tally: Tally,
    keep: Callable[[RowResult], None],
) -> None:
    async def here(llm: AsyncLLM) -> None:
        async with llm, aclosing(BatchRun(llm, job.params, identity).run(rows)) as results:
            tally.start_clock()
            async for result in results:
                keep(result)

    if job.ray is None:
        asyncio.run(here(AsyncLLM(**job.llm_arguments)))
        return
    with closing(
        run_on_ray(job.ray, job.llm_arguments, job.params, identity, rows, tally.left)
    ) as results:
        for result in results:
            keep(result)


@contextmanager
def _journal(job: FileJob, source: Path, total: int) -> Iterator[Journal | None]:
    """`None` for an output that cannot be read back, such as a pipe."""
    path = job.output_path
    if path is None or _is_a_stream(path) or path.parent == Path("/dev"):
        yield None
        return
    if path.is_dir() or path.suffix.lower() == ".csv":
        raise InputError(f"--output should be a .jsonl or .parquet file, not {path}.")
    _refuse_if_input(path, source)
    if path.suffix.lower() != ".parquet":
        with Journal(path, total, job.overwrite) as journal:
            yield journal
            journal.finish()
        return

    from endstop.batch import parquet_output

    partial = parquet_output.journal_path(path)
    _refuse_if_input(partial, source)
    target = Path(os.path.realpath(path))
    is_restored = path.is_file() and path.stat().st_size and not (job.overwrite or partial.exists())
    if is_restored:
        parquet_output.restore_journal(path, partial)
    with Journal(partial, total, job.overwrite, path if is_restored else partial) as journal:
        with suppress(OSError):  # a private output's rows are private on their way too
            partial.chmod(path.stat().st_mode | stat.S_IWUSR)
        before = journal.done_count
        try:
            yield journal
        except BaseException:
            if is_restored and journal.done_count == before:
                partial.unlink()
            raise
        journal.finish()
        if journal.done_count:
            parquet_output.write_parquet(partial, target)
        partial.unlink()


def _refuse_if_input(path: Path, source: Path) -> None:
    if path.is_file() and path.samefile(source):
        raise InputError(f"{path} is the input too. Give --output another file.")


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
