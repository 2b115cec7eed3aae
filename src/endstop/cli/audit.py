"""`endstop audit`."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from endstop.audit.run import DEFAULT_BUDGET, audit_rollouts
from endstop.audit.survey import Progress
from endstop.cli import flags, terminal
from endstop.cli.generate_file import rereadable
from endstop.contract.errors import InputError
from endstop.contract.layers import stack
from endstop.contract.params import SamplingParams

_SECONDS_BETWEEN_LOG_LINES = 10
_FROM_GENERATE = ("config", "checkpoint_defaults", "revision", "trust_remote_code", "chat_format")
_MODEL_FLAGS = {name: flags.MODEL_FLAGS[name] for name in _FROM_GENERATE} | {
    "device": flags.Flag(str, "auto, cpu, cuda or cuda:N, for rescoring."),
    "dtype": flags.Flag(str, "auto, float32, bfloat16 or float16, to hold the weights in."),
}


@flags.with_flags(settings=flags.SETTING_FLAGS, model_options=_MODEL_FLAGS)
def audit(
    model: Annotated[str, typer.Argument(help="The checkpoint that should have sampled them.")],
    file: Annotated[Path, typer.Argument(help="JSON Lines, JSON, CSV or Parquet; - for stdin.")],
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write the report as one HTML file.")] = None,
    budget: Annotated[int, typer.Option(help="About how many tokens to rescore.")] = DEFAULT_BUDGET,
    encoding: Annotated[str | None, typer.Option(help="The file's, if not Unicode.")] = None,
    settings: dict[str, Any],
    model_options: dict[str, Any],
) -> None:
    """Rescore rollouts, and name the cause if they are not what the settings claim.

    FILE has rows with prompt_token_ids, token_ids and logprobs, or is a job's output or a session
    export. Settings that a row records win over the flags. The exit status is 1 on a finding.
    """
    if html and not html.parent.is_dir():
        raise InputError(f"Cannot write the page to {html}: there is no folder {html.parent}.")
    if html and (html.is_dir() or html.resolve() == file.resolve()):
        raise InputError(f"Cannot write the page to {html}. Give --html a file of its own.")
    arguments = flags.llm_arguments(model, model_options)
    checkpoint = flags.load_checkpoint(arguments)
    inherited = [checkpoint.sampling_defaults] if arguments["checkpoint_defaults"] else []
    claimed = stack(*inherited, arguments["params"], SamplingParams(**settings))
    options = {name: arguments[name] for name in arguments.keys() & {"device", "dtype"}}
    with rereadable(file) as source, _progress() as progress:
        report = audit_rollouts(
            checkpoint,
            source,
            claimed,
            budget=budget,
            encoding=encoding,
            progress=progress,
            **options,
        )
    terminal.show(json.dumps(report.to_dict(), indent=1) if as_json else str(report))
    if html:
        html.write_text(report.to_html(), encoding="utf-8", errors="backslashreplace")
    if report.findings:
        raise typer.Exit(terminal.EXIT_SOME_FAILED)


@contextmanager
def _progress() -> Iterator[Progress]:
    """A status line on a terminal. A log gets a line for each stage, and one now and then."""
    last_stage, last_time = "", 0.0
    is_terminal = terminal.console.is_terminal
    pause = 0.1 if is_terminal else _SECONDS_BETWEEN_LOG_LINES

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal last_stage, last_time
        if stage != last_stage or time.monotonic() - last_time > pause:
            count = f": {done:,} of {total:,}" if total else f": {done:,}" if done > 1 else ""
            (status.update if is_terminal else terminal.report)(stage + count)
            last_stage, last_time = stage, time.monotonic()

    with terminal.console.status("Reading rows") as status:
        yield show
