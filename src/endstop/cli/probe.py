"""`endstop probe`."""

from pathlib import Path
from typing import Annotated

import typer

from endstop.checkpoint import Checkpoint
from endstop.cli import terminal
from endstop.contract.errors import InputError


def probe(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    tokenizer: Annotated[str | None, typer.Option(help="A model's tokenizer and EOS.")] = None,
    trust_remote_code: Annotated[bool, typer.Option(help="Let its own code run.")] = False,
) -> None:
    """Write the probe: a tiny Llama whose output is known, for `endstop check`."""
    from endstop.diagnose.probe_folder import write_probe

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. The probe overwrites nothing.")
    source = Checkpoint.load(tokenizer, trust_remote_code=trust_remote_code) if tokenizer else None
    write_probe(folder, source)
    terminal.report(f"Wrote the probe. Serve {folder} on your engine, then run endstop check.")
