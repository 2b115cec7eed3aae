"""`endstop serve`."""

import contextlib
import signal
import socket
import ssl
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from endstop.async_llm import AsyncLLM
from endstop.cli import flags, terminal
from endstop.cli.collector import rare_collections
from endstop.cli.event_loop import run_on_fastest_loop
from endstop.config import load_config
from endstop.contract import layers
from endstop.contract.errors import SettingError
from endstop.contract.params import SamplingParams
from endstop.files.descriptors import raise_open_file_limit
from endstop.sessions.database import MAX_MEMORY_BYTES
from endstop.sessions.store import SessionStore

# The embedded engine gives up the GIL at each of a step's thousand torch calls. Beside a busy
# thread it waits this long each time, which at Python's default of 5 ms would stop every stream.
_GIL_SWITCH_SECONDS = 1e-4


class RequestParams(StrEnum):
    """Whether a request may override the config's sampling values."""

    DEFAULT = "default"
    ENFORCE = "enforce"


class History(StrEnum):
    """What a chat's prompt is where the template would write an earlier turn otherwise."""

    SAMPLED = "sampled"
    TEMPLATE = "template"


@flags.with_flags(
    model_options=flags.MODEL_FLAGS, lora_options=flags.LORA_FLAGS, settings=flags.SETTING_FLAGS
)
def serve(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.")] = None,
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[str | None, typer.Option(help="The name for clients.")] = None,
    request_params: Annotated[
        RequestParams,
        typer.Option(help="Whether a request may change the config's sampling values."),
    ] = RequestParams.DEFAULT,
    render_only: Annotated[
        bool, typer.Option("--render-only", help="Render and derender with a tokenizer alone.")
    ] = False,
    reasoning: Annotated[bool, typer.Option(help="Split reasoning off a chat's content.")] = True,
    history: Annotated[
        History, typer.Option(help="Keep the ids that messages carry, or follow the template.")
    ] = History.SAMPLED,
    escape_control_tokens: Annotated[
        bool, typer.Option(help="Encode control tokens that messages spell as plain text.")
    ] = False,
    api_key: Annotated[
        str | None, typer.Option(envvar="ENDSTOP_SERVER_API_KEY", help="The key that clients need.")
    ] = None,
    admin_key: Annotated[
        str | None,
        typer.Option(
            envvar="ENDSTOP_SERVER_ADMIN_KEY",
            help="The trainer's key. It turns on the routes for weights, and alone reads sessions.",
        ),
    ] = None,
    sessions: Annotated[
        Path | None, typer.Option(help="Keep sessions in this SQLite file, and not in memory.")
    ] = None,
    max_session_bytes: Annotated[
        int, typer.Option(min=1, help="Of sessions in memory; past it, a new one gets 429.")
    ] = MAX_MEMORY_BYTES,
    ssl_certfile: Annotated[
        Path | None, typer.Option(help="Serve HTTPS with this PEM file.")
    ] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="Its key, if that is apart.")] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="Origins of web pages that may call it (CORS), or *.")
    ] = None,
    access_log: Annotated[
        bool, typer.Option(help="Write a JSON line for each request to stderr.")
    ] = False,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="Larger bodies get 413.")] = 8 << 20,
    max_queue: Annotated[int, typer.Option(min=1, help="Samples in flight; more get 429.")] = 4096,
    drain_seconds: Annotated[int, typer.Option(min=0, help="Time to finish on SIGTERM.")] = 300,
    receive_seconds: Annotated[
        float, typer.Option(min=0.1, help="Time for a half-sent request, before a 408.")
    ] = 30,
    model_options: dict[str, Any],
    lora_options: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Serve a backend through OpenAI's, Anthropic's and vLLM's routes, and record sessions."""
    try:
        from endstop.server.app import Limits, create_app
        from endstop.server.http_server import HttpServer
        from endstop.server.render import Policy, Renderer
    except ModuleNotFoundError as error:
        raise SettingError(f"serve needs {error.name}. Install Endstop's 'server' extra.") from None
    _check_keys(api_key, admin_key)
    if render_only and (sessions or admin_key or lora_options):
        raise SettingError(
            "--render-only generates nothing, so drop --sessions, --admin-key and --lora-modules."
        )
    tls = _tls_context(ssl_certfile, ssl_keyfile)
    origins = [each.strip(" /") for given in allowed_origins or () for each in given.split(",")]
    limits = Limits(api_key, max_body_bytes, max_queue, admin_key, origins, access_log)
    arguments, flagged = flags.llm_arguments(model, model_options), SamplingParams(**settings)
    configs = [arguments["params"]]
    if "config" in model_options:
        configs.append(load_config(model_options["config"]).validation_params)
    arguments["params"] = layers.stack(arguments["params"], flagged)
    loras = flags.lora_folders(lora_options, arguments["params"])
    listener = _bind(host, port)  # before the model loads, in case the port is taken

    llm = None if render_only else AsyncLLM(**arguments)
    checkpoint = llm.checkpoint if llm else flags.load_checkpoint(arguments)
    lowest = [checkpoint.sampling_defaults] if arguments["checkpoint_defaults"] else []
    params, *validation = (layers.stack(*lowest, config, flagged) for config in configs)
    policy = Policy(
        params,
        next(iter(validation), None),
        enforce=request_params == "enforce",
        parses_reasoning=reasoning,
        history="template" if history == "template" else "sampled",
        escape_control_tokens=escape_control_tokens,
    )
    name = served_model_name or checkpoint.model

    async def run() -> None:
        async with contextlib.AsyncExitStack() as stack:
            store, path = None, sessions and sessions.expanduser()
            if llm:
                await stack.enter_async_context(llm)
                for lora, folder in loras.items():
                    await llm.load_lora(lora, folder)
                store = SessionStore(path, checkpoint.token_bytes, max_session_bytes)
                stack.callback(store.close)
            limit = arguments["max_model_len"]
            context = llm.backend.context_length if llm else checkpoint.usable_context(limit)
            app = create_app(Renderer(checkpoint, context, policy), llm, name, limits, store)
            server = HttpServer(app, receive_seconds, drain_seconds, tls)
            server.is_paused = lambda: bool(llm and llm.is_paused)
            listener.listen(server.config.backlog)
            address = f"{'https' if tls else 'http'}://{host}:{listener.getsockname()[1]}"
            terminal.report(f"Serving {name} at {address}")
            # uvicorn raises the signal again once it has drained, and the LLM is yet to close.
            signal.signal(signal.SIGTERM, lambda *_: None)
            with rare_collections():
                await server.serve([listener])

    raise_open_file_limit()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    run_on_fastest_loop(run())


def _check_keys(api_key: str | None, admin_key: str | None) -> None:
    for name, key in (("API key", api_key), ("admin key", admin_key)):
        if key == "":
            raise SettingError(f"The {name} is empty. Leave it out to serve without one.")
    if admin_key and admin_key == api_key:
        raise SettingError("The admin key is the API key, which agents have. Give another.")


def _tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key:
            raise SettingError("--ssl-keyfile goes with --ssl-certfile. Give both.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would prompt for one
    except OSError as error:
        raise SettingError(
            f"Cannot read {certificate} with an unencrypted key: {error}. Give PEM files, "
            "and --ssl-keyfile if the key is apart."
        ) from None
    return context


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        raise SettingError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    return listener
