"""`endstop explain`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from endstop.backends.adapters import OUTSIDE_ENGINES
from endstop.checkpoint import Checkpoint
from endstop.cli import flags, terminal
from endstop.config import Config, load_config
from endstop.contract.errors import SettingError
from endstop.contract.layers import resolve, stack
from endstop.contract.names import unknown_name
from endstop.contract.params import SamplingParams


@flags.with_flags(settings=flags.SETTING_FLAGS)
def explain(
    config: Annotated[Path | None, typer.Argument(help="Endstop's or NeMo-RL's.")] = None,
    *,
    backend: Annotated[list[str] | None, typer.Option(help="Only this; may repeat.")] = None,
    model: Annotated[str | None, typer.Option(help="Fill in this checkpoint's EOS ids.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
    settings: dict[str, Any],
) -> None:
    """Show what each backend is sent for a config or flags, and what it would do unaided."""
    from endstop.diagnose.explain import explain as explain_paths

    for name in set(backend or ()) - {"local", *OUTSIDE_ENGINES}:
        raise SettingError(unknown_name("backend", name, ["local", *OUTSIDE_ENGINES]))
    loaded = load_config(config) if config else Config()
    params = stack(loaded.params, SamplingParams(**settings))
    engines = [name for name in OUTSIDE_ENGINES if not backend or name in backend]
    paths = explain_paths(params, engines, Checkpoint.load(model) if model else None)
    if as_json:
        about = {"settings": resolve(params).given(), "ignored_keys": loaded.ignored_keys}
        print(json.dumps(about | {"paths": paths}, indent=1))
        return
    terminal.show(f"The embedded engine runs it natively as: {resolve(params) or 'the defaults'}")
    if loaded.ignored_keys:
        terminal.show(f"Ignored: {', '.join(loaded.ignored_keys)}")
    if not model:
        terminal.show("The checkpoint's EOS ids are added to the stop ids; --model fills them in.")
    for path in paths:
        terminal.show(f"\n{path['backend']}, {path['path']}")
        for each in path["settings"]:
            parts = [each["status"], each["why"], each["sent_as"] and f"sent as {each['sent_as']}"]
            verdict = "; ".join(filter(None, parts))
            line = f"  {each['setting']}={json.dumps(each['value'])}: {verdict}"
            terminal.show(line + (f". Sent raw: {each['unaided']}" if each["unaided"] else ""))
        payload = json.dumps(path["payload"]) if path["payload"] else "none is sent"
        terminal.show(f"  payload: {payload}")
