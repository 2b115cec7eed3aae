"""`load_config`: Endstop's own flat files, and NeMo-RL's as they are.

documents.py parses a file into plain data. Its top-level keys then choose flat.py or nemo_rl.py,
each of which gives a `Config`.
"""

import os
from pathlib import Path

from endstop.config import flat
from endstop.config.config import Config
from endstop.config.documents import read_document
from endstop.contract.errors import ConfigError, SettingError

__all__ = ["Config", "load_config"]


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read a YAML, JSON or TOML file. Anything wrong with it raises `ConfigError`."""
    file = Path(path).expanduser()
    document = read_document(file)
    try:
        if document.keys() & {"policy", "generation", "defaults"}:
            from endstop.config import nemo_rl  # OmegaConf is slow to import

            return nemo_rl.read(file, document)
        return flat.read(document)
    except SettingError as error:
        raise ConfigError(f"{file}: {error}") from None
