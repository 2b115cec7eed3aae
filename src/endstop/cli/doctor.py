"""`endstop doctor`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from endstop.checkpoint import Checkpoint
from endstop.cli import flags, terminal
from endstop.contract.errors import InputError
from endstop.diagnose.doctor import corrected_generation_config, describe_token, end_marker, examine
from endstop.diagnose.round_trip import round_trip
from endstop.files.atomic import replacing


@flags.with_flags(chat_options={k: flags.MODEL_FLAGS[k] for k in ("chat_template", "chat_format")})
def doctor(
    model: Annotated[str, typer.Argument(help="A hub name or a folder. No weights are read.")],
    *,
    fix: Annotated[Path | None, typer.Option(help="Write generation_config.json there.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let --fix replace one.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    revision: Annotated[str | None, typer.Option(help="The hub branch, tag or commit.")] = None,
    trust_remote_code: Annotated[bool, typer.Option(help="Let its tokenizer's code run.")] = False,
    chat_options: dict[str, Any],
) -> None:
    """Show a checkpoint's EOS ids and chat format, and what its metadata will do on each engine.

    The exit status is 1 if there is a fault and no --fix.
    """
    checkpoint = Checkpoint.load(
        model, revision=revision, trust_remote_code=trust_remote_code, **chat_options
    )
    trip = round_trip(checkpoint)
    marker, remarks = end_marker(checkpoint), examine(checkpoint, trip)
    has_fault = any(remark.severity == "fault" for remark in remarks)
    family = checkpoint.chat_format.family.name
    if as_json:
        about = {"model": model, "eos_sources": checkpoint.eos_sources, "end_marker": marker}
        chats = {"family": family, "round_trip": {k: v or "ok" for k, v in trip.items()}}
        print(json.dumps(about | chats | {"remarks": list(map(asdict, remarks))}, indent=1))
    else:
        for token, sources in checkpoint.eos_sources.items():
            terminal.show(f"EOS {describe_token(checkpoint, token)}: {', '.join(sources)}")
        shown = "none found" if marker is None else describe_token(checkpoint, marker)
        terminal.show(f"The chat template's end marker: {shown}")
        terminal.show(f"The chat format's family: {family}")
        if trip:
            steps = (f"{step} {'fails' if problem else 'ok'}" for step, problem in trip.items())
            terminal.show(f"A round trip: {', '.join(steps)}")
        for remark in remarks:
            terminal.show(f"{remark.severity.capitalize()}: {remark.name} ({remark.engines})")
            terminal.show(f"  {remark.message}")
        if not has_fault:
            terminal.show("No faults.")
    if fix:
        text = json.dumps(corrected_generation_config(checkpoint), indent=2)
        _write(fix / "generation_config.json", text, overwrite)
    elif has_fault:
        terminal.report("--fix DIR writes a generation_config.json that declares every EOS id.")
        raise typer.Exit(terminal.EXIT_SOME_FAILED)


def _write(path: Path, text: str, overwrite: bool) -> None:
    if (path.exists() or path.is_symlink()) and not overwrite:
        raise InputError(f"{path} exists. Give another folder, or --overwrite to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Replacing, since in the hub's cache the file is a link to one that other snapshots share.
    with replacing(path) as file:
        file.write(f"{text}\n".encode())
    terminal.report(f"Wrote {path}.")
