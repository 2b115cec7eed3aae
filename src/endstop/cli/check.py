"""`endstop check`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from endstop.backends.adapters import OUTSIDE_ENGINES
from endstop.backends.options import parse_options
from endstop.cli import flags, terminal
from endstop.contract.errors import EngineError, EngineUnavailableError
from endstop.llm import LLM

if TYPE_CHECKING:
    from endstop.diagnose.report import Report

_SERVER_DEFAULTS = {"timeout": 120, "max_retries": 1}  # so that a frozen server is soon reported
_STYLES = {"same": "green", "differs": "bold red", "refused": "yellow", "approximate": "yellow"}


@flags.with_flags(model_options=flags.MODEL_FLAGS)
def check(
    model: Annotated[str | None, typer.Argument(help="The served checkpoint.")] = None,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write the report as one HTML file.")] = None,
    beside: Annotated[list[Path] | None, typer.Option(help="Other reports, for --html.")] = None,
    baseline: Annotated[Path | None, typer.Option(help="A report of known differences.")] = None,
    model_options: dict[str, Any],
) -> None:
    """Show where an engine departs from the contract, as it is and through Endstop.

    With --url and no --backend, the engine is recognised. --backend openai checks any
    OpenAI-compatible server as it is. The exit status is 1 if there is a difference that the
    baseline does not hold.
    """
    from endstop.diagnose.html_report import html_report
    from endstop.diagnose.report import differences, read_report

    accepted = differences(read_report(baseline)) if baseline else set()
    others = list(map(read_report, beside or ()))
    report, interruption = _run(flags.llm_arguments(model, model_options))
    new = differences(report) - accepted
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _show(report, new)
    if html:
        html.write_text(html_report([report, *others]), encoding="utf-8", errors="backslashreplace")
    if interruption:
        raise interruption
    if new:
        raise typer.Exit(terminal.EXIT_SOME_FAILED)


def _run(arguments: dict[str, Any]) -> tuple["Report", EngineUnavailableError | None]:
    """If the server falls silent, the report has the cases that were finished by then."""
    from endstop.backends.outside.server_connection import ServerOptions
    from endstop.diagnose.case import LeftOutError
    from endstop.diagnose.learned import learn_trials
    from endstop.diagnose.probe import is_probe
    from endstop.diagnose.raw_server import ANY_SERVER, RawServer
    from endstop.diagnose.report import make_report
    from endstop.diagnose.subject import Subject, ThroughEndstop
    from endstop.diagnose.suite import Finding, run_suite

    checkpoint = flags.load_checkpoint(arguments)
    backend, url = arguments["backend"], arguments["url"]
    subjects: dict[str, Subject] = {}
    with ExitStack() as stack:
        if url:
            if backend in ("local", ANY_SERVER, *OUTSIDE_ENGINES):  # a plug-in has its own options
                arguments = _SERVER_DEFAULTS | arguments
            given = {k: v for k, v in arguments.items() if k in ServerOptions.model_fields}
            options = parse_options(ServerOptions, backend, given)
            known = None if backend == "local" else backend
            raw = stack.enter_context(RawServer(checkpoint, url, known, options))
            subjects["engine"], backend = raw, raw.backend
        if backend != ANY_SERVER:
            # A config's own settings would change what the cases must give.
            arguments = arguments | {"params": None, "strict": False, "checkpoint_defaults": False}
            arguments |= {"model": checkpoint, "backend": backend}
            subjects["endstop"] = ThroughEndstop(stack.enter_context(LLM(**arguments)))
        try:
            learned = None if is_probe(checkpoint) else learn_trials(list(subjects.values())[-1])
        except LeftOutError as error:
            raise EngineError(
                f"Nothing can be checked: {error}. Serve the probe instead."
            ) from None
        columns: dict[str, list[Finding]] = {}
        interruption = None
        try:
            with terminal.console.status("Checking"):
                for name, subject in subjects.items():
                    for finding in run_suite(subject, learned):
                        columns.setdefault(name, []).append(finding)
        except EngineUnavailableError as error:
            if not columns:
                raise
            interruption = error
    report = make_report(checkpoint.model, backend, url, columns)
    return report | ({"incomplete": str(interruption)} if interruption else {}), interruption


def _show(report: "Report", new: set[tuple[str, str, str]]) -> None:
    from endstop.diagnose.report import COLUMNS, tally

    columns = [column for column in COLUMNS if column in report["cases"][0]]
    table = Table("Group", "Case", *(COLUMNS[column] for column in columns), box=None)
    for case in report["cases"]:
        statuses = [case[column]["status"] if column in case else "" for column in columns]
        styled = [terminal.text(status, _STYLES.get(status, "dim")) for status in statuses]
        table.add_row(case["group"], case["name"], *styled)
    terminal.output.print(table)
    for case in report["cases"]:
        for column in columns:
            if (cell := case.get(column)) and (case["name"], column, cell["status"]) in new:
                terminal.show(f"\n{case['name']} ({COLUMNS[column].lower()}): {cell['status']}")
                for key in ("expected", "actual", "harm", "curl"):
                    if key in cell:
                        terminal.show(f"  {key + ':':9} {cell[key]}")
    terminal.show("")
    for column in columns:
        terminal.show(f"{COLUMNS[column]}: {tally(report, column)}")
        cells = [case[column] for case in report["cases"] if column in case]
        reasons = [cell["actual"] for cell in cells if cell["status"] == "left out"]
        for reason in dict.fromkeys(reasons):
            terminal.show(f"  {reasons.count(reason)} left out: {reason}")
