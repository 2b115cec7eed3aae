"""`load_config`: Endstop's own flat files, and NeMo-RL's as they are."""

import os
from pathlib import Path

from endstop.config import flat, nemo_rl
from endstop.config.config import Config
from endstop.config.documents import read_document
from endstop.contract.errors import ConfigError, SettingError

__all__ = ["Config", "load_config"]


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read a YAML, JSON or TOML file. Anything wrong with it raises `ConfigError`."""
    file = Path(path).expanduser()
    document = read_document(file)
    try:
        if nemo_rl.is_nemo_rl(document):
            return nemo_rl.read(file, document)
        return flat.read(document)
    except SettingError as error:
        raise ConfigError(f"{file}: {error}") from None
