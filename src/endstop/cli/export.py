"""`endstop export`."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote as in_a_url

import typer

from endstop.backends.outside.http_client import HttpClient
from endstop.backends.outside.http_options import HttpOptions
from endstop.cli import terminal
from endstop.contract.errors import EngineError, SettingError
from endstop.contract.names import counted, quote
from endstop.files.atomic import replacing
from endstop.sessions.store import NoSessionError, SessionStore

_SESSIONS_A_PAGE = 1000
_OTHER_FORMATS = (".csv", ".tsv", ".gz", ".zst", ".arrow")
_ADVICE = {  # by the server's status
    None: "cannot be reached. Check the URL; for a private certificate, set SSL_CERT_FILE",
    401: "needs a key. Give --admin-key",
    403: "needs its admin key. Give --admin-key",
    404: "has no sessions there. Give the URL with no path, and pick one with --session",
}


class _Source(NamedTuple):
    summaries: Callable[[str, int], list[dict[str, Any]]]
    read: Callable[[str], dict[str, Any]]

    def ids(self) -> Iterator[str]:
        after = ""
        while page := self.summaries(after, _SESSIONS_A_PAGE):
            yield from (each["id"] for each in page)
            after = page[-1]["id"]


def export(
    sources: Annotated[
        list[str], typer.Argument(help="Files of serve --sessions, or the URLs of servers.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="JSON Lines, or .parquet. The default is stdout."),
    ] = None,
    session: Annotated[
        list[str] | None, typer.Option(help="Only this session. It may be repeated.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
    admin_key: Annotated[
        str | None,
        typer.Option(
            envvar="ENDSTOP_SERVER_ADMIN_KEY", help="A server's admin key, or else its API key."
        ),
    ] = None,
) -> None:
    """Write recorded sessions with one row for each trajectory."""
    from endstop.sessions.export import Row, rows_of, write_json_lines, write_parquet

    if output:
        _check_output(output, sources, overwrite)
    wanted, written, row_count = set(session or ()), set[str](), 0

    def rows(opened: list[_Source]) -> Iterator[Row]:
        nonlocal row_count
        for source in opened:
            for session_id in (each for each in source.ids() if not wanted or each in wanted):
                try:
                    recorded = source.read(session_id)
                except NoSessionError:  # deleted since it was listed
                    continue
                if session_id in written:
                    terminal.report(f"warning: Two sources have the session {quote(session_id)}.")
                written.add(session_id)
                row_count += len(recorded["trajectories"])
                yield from rows_of(recorded)
        if missing := wanted - written:
            raise SettingError(f"There is no session {quote(min(missing))}.")

    with ExitStack() as stack:
        opened = [_open(each, admin_key, stack) for each in dict.fromkeys(sources)]
        file = stack.enter_context(replacing(output)) if output else sys.stdout.buffer
        is_parquet = output and output.suffix.lower() == ".parquet"
        (write_parquet if is_parquet else write_json_lines)(rows(opened), file)
    trajectories = f"{row_count:,} {'trajectory' if row_count == 1 else 'trajectories'}"
    terminal.report(f"Wrote {trajectories} of {counted(len(written), 'session')}.")


def _check_output(output: Path, sources: list[str], overwrite: bool) -> None:
    if output.suffix.lower() in _OTHER_FORMATS:
        raise SettingError(f"export does not write {output.suffix}. Give .jsonl or .parquet.")
    if not output.parent.is_dir():
        raise SettingError(f"There is no folder {output.parent}. Make it first.")
    if output.exists():
        if any(Path(each).exists() and output.samefile(each) for each in sources):
            raise SettingError(f"{output} holds the sessions themselves. Give another output.")
        if not overwrite:
            raise SettingError(f"{output} exists. Give another file, or --overwrite.")


def _open(source: str, key: str | None, stack: ExitStack) -> _Source:
    if not source.lower().startswith(("http://", "https://")):
        if not Path(source).is_file():
            raise SettingError(f"There is no file {source!r}. Give a file of sessions, or a URL.")
        store = stack.enter_context(closing(SessionStore(Path(source))))
        return _Source(store.summaries, store.read)
    http = HttpClient("The server", source, HttpOptions.model_validate({"api_key": key}))
    run = stack.enter_context(asyncio.Runner()).run
    stack.callback(lambda: run(http.close()))

    def summaries(after: str, limit: int) -> list[dict[str, Any]]:
        route = f"/sessions?limit={limit}&after={in_a_url(after, safe='')}"
        try:
            return list(run(http.json(route))["sessions"])
        except EngineError as error:  # whose own advice is about a backend's options
            if error.status not in _ADVICE:
                raise
            raise SettingError(f"{http.description} {_ADVICE[error.status]}.") from None

    def read(session_id: str) -> dict[str, Any]:
        if (recorded := run(http.optional(f"/sessions/{in_a_url(session_id, safe='')}"))) is None:
            raise NoSessionError
        return dict(recorded)

    return _Source(summaries, read)
