"""`endstop generate --input`: progress, bad rows and the summary."""

import asyncio
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

import typer
from rich.progress import MofNCompleteColumn, Progress

from endstop.async_llm import AsyncLLM
from endstop.batch.input_file import read_rows
from endstop.batch.job import Job, RowResult
from endstop.batch.output import json_line
from endstop.cli import terminal
from endstop.contract.errors import InputError
from endstop.contract.params import SamplingParams

_STANDARD_STREAM = Path("-")
_SECONDS_BETWEEN_LOG_LINES = 10


def generate_file(
    llm_arguments: dict[str, Any],
    params: SamplingParams,
    input_path: Path,
    output_path: Path | None,
    overwrite: bool,
    encoding: str | None,
) -> None:
    output_path = None if output_path == _STANDARD_STREAM else output_path
    with _rereadable(input_path) as source:
        # Reading it all first finds a broken file before the model loads.
        total = sum(1 for _ in read_rows(source, encoding))
        if not total:
            raise InputError(f"{input_path} has no rows.")
        if output_path:
            _check_output(output_path, source, overwrite)
        llm = AsyncLLM(**llm_arguments)
        tally = _Tally(input_path, total)

        async def run(output: TextIO) -> None:
            rows = enumerate(read_rows(source, encoding))
            async with llm, aclosing(Job(llm, params).run(rows)) as results:
                async for result in results:
                    output.write("".join(map(json_line, result.records)))
                    output.flush()
                    tally.add(result)

        try:
            with _open_output(output_path) as output, tally.progress:
                asyncio.run(run(output))
        except OSError as error:
            raise InputError(f"Cannot write {output_path or 'stdout'}: {error.strerror}.") from None
        finally:
            terminal.report(tally.summary())
    if tally.failed:
        raise typer.Exit(terminal.EXIT_SOME_FAILED)


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """The path, or a copy of what a pipe holds."""
    if path != _STANDARD_STREAM and not (path.is_fifo() or path.is_char_device()):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        piped = nullcontext(sys.stdin.buffer) if path == _STANDARD_STREAM else path.open("rb")
        with piped as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def _check_output(path: Path, source: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --output a file.")
    if path.suffix.lower() in (".csv", ".parquet"):
        raise InputError(f"The output is JSON Lines, so {path.name} should end in .jsonl.")
    if path.is_file() and path.samefile(source):
        raise InputError(f"{path} is the input too. Give --output another file.")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise InputError(f"{path} exists. Give another file, or --overwrite to replace it.")


@contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        yield file


class _Tally:
    def __init__(self, input_path: Path, total: int) -> None:
        self.failed = 0
        self.progress = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=terminal.console,
            transient=True,
            redirect_stdout=False,
            disable=not terminal.console.is_terminal,
        )
        self._bar = self.progress.add_task("Rows", total=total)
        self._input_path, self._total = input_path, total
        self._rows = self._tokens = 0
        self._reasons: Counter[str] = Counter()
        self._started = self._logged = time.perf_counter()

    def add(self, result: RowResult) -> None:
        self._rows += 1
        if result.error:
            self.failed += 1
            terminal.report(f"{self._input_path}, {result.place}: {result.error}")
        for record in result.records:
            self._reasons[record["finish_reason"]] += 1
            self._tokens += len(record["token_ids"])
        self.progress.advance(self._bar)
        now = time.perf_counter()
        if self.progress.disable and now - self._logged > _SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            terminal.report(f"{self._rows:,} of {terminal.count(self._total, 'row')}")

    def summary(self) -> str:
        seconds = time.perf_counter() - self._started
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self._reasons.most_common())
        failures = f", {self.failed:,} failed" if self.failed else ""
        return (
            f"{self._rows - self.failed:,} of {terminal.count(self._total, 'row')} done{failures}. "
            f"Finish reasons: {reasons or 'none'}. {terminal.count(self._tokens, 'token')} "
            f"in {seconds:.1f} s, {self._tokens / seconds:,.1f} tokens/s."
        )
